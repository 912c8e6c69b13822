"""Removes passwords, keys and absolute paths from whatever leaves this computer."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from trainer.core.names import snake_case

HIDDEN = "***"
_MIN_SECRET_LENGTH = 4  # A shorter secret would also be found in ordinary text.

_PASSWORD_NAME = re.compile(
    r"password|passwd|passphrase|passcode|secret|credential|authorization|cookie|webhook|apikey|accesskey"
    r"|(^|_)(pass|pwd|pw|pin|auth|creds|bearer|jwt|sas)$"
)
_TOKEN_NAME = re.compile(r"(token|(^|_)key|(api|access|private)_keys|(api|access|auth)_tokens)(_id|_value)?$")
# These name a language model's special tokens, or the keys of dicts and tables.
_HARMLESS_TOKEN_NAME = re.compile(
    r"(^|_)(pad|eos|bos|unk|end|start|stop|sep|cls|mask|special|per|sort|input|output|label|target|image|text|group"
    r"|split|metric|score|loss|monitor|primary)_(token|key)(_id)?$"
)
_REGISTRY_KEY = re.compile(r"(scores|train|shared|run|layers|optimizers?|loss|losses|grads|activations|hooks|data)\.")

_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*", re.DOTALL)
_KNOWN_KEY_FORMAT = re.compile(
    r"\b((hf_|gh[pousr]_|dapi)[a-zA-Z0-9]{20}|(sk-|github_pat_|glpat-|xox[abp]-|AIza|eyJ)[\w-]{18}|A[KS]IA[A-Z0-9]{16})"
    r"[\w.-]*"
)
_AUTH_HEADER = re.compile(r"\b(Bearer |Basic (?![a-z]+\b))[\w.~+/=-]{8,}")
_ASSIGNMENT = re.compile(r"""(?<![\w-])(?:--(?P<flag>[\w-]+)[ =]|(?P<name>[\w-]+)["']? ?[=:] ?)""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|\{[^}]*\}|(?:Bearer |Basic |Token )?[^\s;&,)]+""")
_URL = re.compile(r"""(?<![\w+.-])(?P<scheme>[a-zA-Z][\w+.-]*)://(?P<user>\S{0,512}@)?(?P<rest>[^\s"'<>]*)""")
_LOGIN = re.compile(r"(?<![\w.-])[\w.-]+:(?!//)(?P<password>[^\s@]{1,128})@(?=[\w(])")
_PATH_PART = r"""[^\s/\\"'<>|,;:()\[\]]+"""
# This matches the folders of a path, whose names may have a few spaces. The file's own name stays.
_FOLDERS = re.compile(
    rf"(?<![\w./\\<…*)\]}}-])(?!(?<=:)//)(?:~|[A-Za-z]:|\\)?[/\\]+(?:{_PATH_PART}(?: {_PATH_PART}){{0,4}}[/\\]+)+"
)
_WHOLE_PATH = re.compile(r"(?:~?/|[A-Za-z]:[/\\]|\\\\)[^\n:]*[/\\](?=[^/\\])")


def _is_secret(name: str, value: Any) -> bool:
    """Returns whether a setting holds a secret, judging by its name, which may be a dotted key, and by its type."""
    *tables, last_name = map(snake_case, name.split("."))
    describes_component = isinstance(value, Mapping) and ("type" in value or "shape" in value)
    if value is None or isinstance(value, bool | float) or describes_component or value == "":
        return False
    # Layers' names, and the first two parts of a key such as `hooks.webhook.every`, only name a part of the run.
    inner_tables = [] if tables[:1] == ["layers"] else tables[2:]
    if any(map(_PASSWORD_NAME.search, [last_name, *inner_tables])):
        return True
    if isinstance(value, int | Mapping) or (isinstance(value, str) and _REGISTRY_KEY.match(value)):
        return False
    return bool(_TOKEN_NAME.search(last_name)) and not _HARMLESS_TOKEN_NAME.search(last_name)


def _secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    """Yields the text of each secret in `value`. `is_secret` says that an enclosing key has a secret's name."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets_in(item, is_secret or _is_secret(str(name), item))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, is_secret)
    elif is_secret and type(value) in (str, int):
        yield str(value)
    elif isinstance(value, str):
        for url in _URL.finditer(value):
            password = (url["user"] or "").removesuffix("@").partition(":")[2]
            yield from (password, unquote(password))
        yield from (value[start:end].strip("\"'") for start, end in _assigned_secrets(value))


def _assigned_secrets(text: str) -> Iterator[tuple[int, int]]:
    """Yields the span of each secret value in text such as `password=x`, `"token": "x"` or `--api-key x`."""
    end = 0
    for match in _ASSIGNMENT.finditer(text):
        name = match["flag"] or match["name"]
        if match.start() < end or not _is_secret(name, "text"):
            continue
        value = _VALUE.match(text, match.end())
        if value and _is_secret(name, value[0].strip("\"'")):
            end = value.end()
            yield value.span()


def _redacted_url(url: re.Match[str]) -> str:
    """Returns a URL without its login and its query."""
    scheme = url["scheme"]
    location = re.split(r"[?#;]", url["rest"])[0]
    host, _, path = location.partition("/")
    if not host or scheme == "file":  # It is a local path, so only the file's name stays.
        location = f"…/{path.rpartition('/')[2]}"
    elif path and scheme.startswith(("http", "ws")):  # A web address may have a key anywhere after the host.
        location = f"{host}/…"
    login = f"{HIDDEN}@" if url["user"] else ""
    return f"{scheme}://{login}{location}"


def _redacted_text(text: str, secrets: re.Pattern[str] | None) -> str:
    if text.startswith("data:image/"):
        return text
    text = _URL.sub(_redacted_url, text)
    for pattern in (_PRIVATE_KEY, _KNOWN_KEY_FORMAT, _AUTH_HEADER, secrets):
        if pattern:
            text = pattern.sub(HIDDEN, text)
    text = _LOGIN.sub(f"{HIDDEN}@", text)
    for start, end in reversed(list(_assigned_secrets(text))):
        text = text[:start] + HIDDEN + text[end:]
    if folders := _WHOLE_PATH.match(text):
        text = "…/" + text[folders.end() :]
    return _FOLDERS.sub("…/", text)


def redact(value: Any, settings: Any = None) -> Any:
    """Returns a copy of text, or of dicts and lists, without its passwords, keys and absolute paths.

    A secret is known by its form or by its name, and is then also removed wherever else it stands. So are the
    secrets in `settings`, such as a run's config. Of a path, only the last name stays.

    >>> redact({"api_key": "k3y-42", "note": "k3y-42 failed in /home/ada/job/net.py", "uri": "mysql://ada:pw@db/runs"})
    {'api_key': '***', 'note': '*** failed in …/net.py', 'uri': 'mysql://***@db/runs'}
    """
    known = {each for each in _secrets_in([value, settings]) if len(each) >= _MIN_SECRET_LENGTH}
    choices = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    secrets = re.compile(rf"(?<![^\W_])(?:{choices})(?![^\W_])") if known else None

    def cleaned(item: Any, is_secret: bool = False) -> Any:
        if isinstance(item, Mapping):
            result = {}
            for name, inner in item.items():
                key = _redacted_text(name, None) if isinstance(name, str) else name
                result[key] = cleaned(inner, is_secret or _is_secret(str(name), inner))
            return result
        if isinstance(item, list | tuple):
            return [cleaned(inner, is_secret) for inner in item]
        if is_secret and not (item is None or isinstance(item, bool | float)):
            return HIDDEN
        return _redacted_text(str(item), secrets) if isinstance(item, str | PurePath) else item

    return cleaned(value)

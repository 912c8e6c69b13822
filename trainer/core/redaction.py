"""Takes passwords, keys and absolute paths out of what leaves this computer."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from trainer.core.names import snake_case

HIDDEN = "***"
_SHORTEST_SECRET = 4  # a shorter one would be found inside ordinary text

_PASSWORD = re.compile(
    r"password|passwd|passphrase|passcode|secret|credential|authorization|cookie|webhook|apikey|accesskey"
    r"|(^|_)(pass|pwd|pw|pin|auth|creds|bearer|jwt|sas)$"
)
_TOKEN = re.compile(r"(token|(^|_)key|(api|access|private)_keys|(api|access|auth)_tokens)(_id|_value)?$")
# A language model's special tokens, and the keys of dicts and tables.
_NO_TOKEN = re.compile(
    r"(^|_)(pad|eos|bos|unk|end|start|stop|sep|cls|mask|special|per|sort|input|output|label|target|image|text|group"
    r"|split|metric|score|loss|monitor|primary)_(token|key)(_id)?$"
)
_REGISTRY_KEY = re.compile(r"(scores|train|shared|run|layers|optimizers?|loss|losses|grads|activations|hooks|data)\.")

_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*", re.DOTALL)
_KNOWN_KEY = re.compile(
    r"\b((hf_|gh[pousr]_|dapi)[a-zA-Z0-9]{20}|(sk-|github_pat_|glpat-|xox[abp]-|AIza|eyJ)[\w-]{18}|A[KS]IA[A-Z0-9]{16})"
    r"[\w.-]*"
)
_SCHEME_OF_HEADER = re.compile(r"\b(Bearer |Basic (?![a-z]+\b))[\w.~+/=-]{8,}")
_ASSIGNED = re.compile(r"""(?<![\w-])(?:--(?P<flag>[\w-]+)[ =]|(?P<name>[\w-]+)["']? ?[=:] ?)""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|\{[^}]*\}|(?:Bearer |Basic |Token )?[^\s;&,)]+""")
_ADDRESS = re.compile(r"""(?<![\w+.-])(?P<scheme>[a-zA-Z][\w+.-]*)://(?P<user>\S{0,512}@)?(?P<rest>[^\s"'<>]*)""")
_LOGIN = re.compile(r"(?<![\w.-])[\w.-]+:(?!//)(?P<password>[^\s@]{1,128})@(?=[\w(])")
_PART = r"""[^\s/\\"'<>|,;:()\[\]]+"""
# The folders of a path, whose names may have a few spaces. The file's own name stays.
_FOLDERS = re.compile(
    rf"(?<![\w./\\<…*)\]}}-])(?!(?<=:)//)(?:~|[A-Za-z]:|\\)?[/\\]+(?:{_PART}(?: {_PART}){{0,4}}[/\\]+)+"
)
_WHOLE_PATH = re.compile(r"(?:~?/|[A-Za-z]:[/\\]|\\\\)[^\n:]*[/\\](?=[^/\\])")


def _is_secret(name: str, value: Any) -> bool:
    """`name` may be a dotted key. Its first two parts, as in `hooks.webhook.every`, only name a part of the run."""
    *tables, words = map(snake_case, name.split("."))
    is_part = isinstance(value, Mapping) and ("type" in value or "shape" in value)
    if value is None or isinstance(value, bool | float) or is_part or value == "":
        return False
    if any(map(_PASSWORD.search, [words, *(tables[2:] if tables[:1] != ["layers"] else ())])):
        return True
    if isinstance(value, int) or (isinstance(value, str) and _REGISTRY_KEY.match(value)):
        return False
    return not isinstance(value, Mapping) and bool(_TOKEN.search(words)) and not _NO_TOKEN.search(words)


def _secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets_in(item, is_secret or _is_secret(str(name), item))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, is_secret)
    elif is_secret and type(value) in (str, int):
        yield str(value)
    elif isinstance(value, str):
        for address in _ADDRESS.finditer(value):
            password = (address["user"] or "").removesuffix("@").partition(":")[2]
            yield from (password, unquote(password))
        yield from (value[start:end].strip("\"'") for start, end in _assigned_secrets(value))


def _assigned_secrets(text: str) -> Iterator[tuple[int, int]]:
    """Yields where the values are in the likes of `password=x`, `"token": "x"` and `--api-key x`."""
    end = 0
    for match in _ASSIGNED.finditer(text):
        name = match["flag"] or match["name"]
        if match.start() < end or not _is_secret(name, "text"):
            continue
        if (value := _VALUE.match(text, match.end())) and _is_secret(name, value[0].strip("\"'")):
            end = value.end()
            yield value.span()


def _bare_address(address: re.Match[str]) -> str:
    """Keeps the host. A web address may have its key anywhere after that, and a file's address is a path."""
    scheme, rest = address["scheme"], re.split(r"[?#;]", address["rest"])[0]
    host, _, path = rest.partition("/")
    if not host or scheme == "file" or (path and scheme.startswith(("http", "ws"))):
        rest = f"{host}/…" if host and scheme != "file" else f"…/{path.rpartition('/')[2]}"
    return f"{scheme}://{HIDDEN + '@' if address['user'] else ''}{rest}"


def _redacted_text(text: str, secrets: re.Pattern[str] | None) -> str:
    if text.startswith("data:image/"):
        return text
    text = _ADDRESS.sub(_bare_address, text)
    for pattern in (_PRIVATE_KEY, _KNOWN_KEY, _SCHEME_OF_HEADER, secrets):
        text = pattern.sub(HIDDEN, text) if pattern else text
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
    known = {each for each in _secrets_in([value, settings]) if len(each) >= _SHORTEST_SECRET}
    choices = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    secrets = re.compile(rf"(?<![^\W_])(?:{choices})(?![^\W_])") if known else None

    def cleaned(item: Any, is_secret: bool = False) -> Any:
        if isinstance(item, Mapping):
            return {
                _redacted_text(name, None) if isinstance(name, str) else name: cleaned(
                    inner, is_secret or _is_secret(str(name), inner)
                )
                for name, inner in item.items()
            }
        if isinstance(item, list | tuple):
            return [cleaned(inner, is_secret) for inner in item]
        if is_secret and not (item is None or isinstance(item, bool | float)):
            return HIDDEN
        return _redacted_text(str(item), secrets) if isinstance(item, str | PurePath) else item

    return cleaned(value)

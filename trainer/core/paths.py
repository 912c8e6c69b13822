"""Turns what a user gave as a path into a path on this machine."""

import os
import re
from pathlib import Path

from trainer.core.errors import UsageError

# `Path` turns "s3://bucket" into "s3:/bucket". A single letter before the colon is a Windows drive.
_URL_SCHEME = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+:[/\\]")


def is_url(text: str) -> bool:
    """Returns whether `text` starts with a scheme, as "s3://bucket/run" and "https://host/model" do."""
    return _URL_SCHEME.match(text) is not None


def local_path(given: object, name: str = "the path") -> Path:
    """Returns `given` as a path, with a leading `~` expanded. Raises for a URL, empty text or any other type."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or "\0" in text:
        raise UsageError(f"{name} should be a path, not {given!r:.80}")
    if not text.strip():
        raise UsageError(f'{name} is empty; give a path, or "." for the current folder')
    if is_url(text):
        scheme = re.split(r":[/\\]", text)[0]  # The rest may hold a password.
        raise UsageError(
            f"{name} is an address ({scheme}://…), which only a run or a model can be; copy the file to or from there "
            f"yourself, or write ./{scheme}:/… for a local folder of that name"
        )
    path = Path(os.path.expanduser(text))
    # `Path` drops a leading "./", and the result must mean the same when it comes through here again.
    return path.absolute() if is_url(str(path)) or str(path).startswith("~") else path

"""Assembles the page as one HTML text, with its styles and its scripts inside."""

import base64
import hashlib
import json
from importlib import resources
from typing import Any

_SCRIPTS = (
    *("elements", "address", "source", "scales", "charts"),
    *("lines", "comparison", "rewinding", "curves", "confusion", "model", "registry", "hooks", "sweep_charts"),
    *("experiment", "controls", "app"),
)
# A file that begins with this is an earlier report, which may be overwritten.
START = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src """


def _static(name: str) -> str:
    return (resources.files("trainer.web") / "static" / name).read_text(encoding="utf-8")


def page(saved: dict[str, Any] | None = None) -> str:
    """Returns the page. With `saved` replies it stands alone, and otherwise it asks the server that sent it."""
    script = '"use strict";\n' + "\n".join(_static(f"{name}.js") for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'"
    policy += "; form-action 'none'; connect-src " + ("'self'" if saved is None else "'none'")
    data = json.dumps(saved, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return "\n".join(
        [
            f'{START}{policy}">',
            f"<style>{_static('page.css')}</style>",
            _static("page.html"),
            f'<script type="application/json" id="saved">{data}</script>',
            f"<script>{script}</script>",
            "</html>\n",
        ]
    )

"""Assembles the page as one HTML text, with its styles, its scripts and the chart library inside."""

import base64
import hashlib
import json
from importlib import resources
from typing import Any

from plotly.offline import get_plotlyjs

_SCRIPTS = ("elements", "source", "charts", "curves", "model", "registry", "hooks", "experiment", "app")
# A file that begins with this is an earlier report, which may be overwritten.
START = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src """


def _static(name: str) -> str:
    return (resources.files("trainer.web") / "static" / name).read_text(encoding="utf-8")


def page(saved: dict[str, Any] | None = None) -> str:
    """Returns the page. With `saved` replies it stands alone, and otherwise it asks the server that sent it."""
    scripts = [get_plotlyjs(), '"use strict";\n' + "\n".join(_static(f"{name}.js") for name in _SCRIPTS)]
    hashes = (base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in scripts)
    allowed = " ".join(f"'sha256-{each}'" for each in hashes)
    policy = f"{allowed}; style-src 'unsafe-inline'; img-src data:; base-uri 'none'"
    policy += "; form-action 'none'; connect-src " + ("'self'" if saved is None else "'none'")
    data = json.dumps(saved, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return "\n".join(
        [
            f'{START}{policy}">',
            f"<style>{_static('page.css')}</style>",
            _static("page.html"),
            f'<script type="application/json" id="saved">{data}</script>',
            *(f"<script>{each}</script>" for each in scripts),
            "</html>\n",
        ]
    )

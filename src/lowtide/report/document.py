"""The frame of every HTML page that Lowtide writes."""

import base64
import hashlib
from html import escape


def document(title: str, style: str, body: str, script: str = "") -> str:
    """A page that may load nothing, and run only `script`. A character that UTF-8 cannot hold becomes "?"."""
    policy = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
    if script:
        policy += f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
        body += f'<script type="module">{script}</script>'
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(title)}</title><style>
{style}</style></head>
<body>{body}</body></html>
"""
    return page.encode(errors="replace").decode()

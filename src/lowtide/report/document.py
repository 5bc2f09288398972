"""The frame of every HTML page that Lowtide writes."""

from html import escape


def document(title: str, style: str, body: str) -> str:
    """A page that may load nothing and run no script. A character that UTF-8 cannot hold becomes a question mark."""
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)}</title><style>
{style}</style></head>
<body>{body}</body></html>
"""
    return page.encode(errors="replace").decode()

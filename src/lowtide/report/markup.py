"""Building HTML in which everything is text unless it says otherwise."""

from __future__ import annotations

import json
from collections.abc import Sequence
from html import escape
from typing import Any


class Markup(str):
    """Text that is HTML already."""


def joined(*children: object) -> Markup:
    """None and empty texts are left out."""
    return Markup("".join(it if isinstance(it, Markup) else escape(str(it)) for it in children if it is not None))


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """`name` may end in classes, as in "p.note". An underscore in an attribute's name stands for a hyphen."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes) or None}
    pairs = (f' {key.replace("_", "-")}="{escape(str(it))}"' for key, it in attributes.items() if it is not None)
    return Markup(f"<{name}{''.join(pairs)}>{joined(*children)}</{name}>")


def breakable(name: str) -> Markup:
    """A long name may break after each of its dots."""
    return Markup(escape(name).replace(".", ".<wbr>"))


def with_code(text: str) -> Markup:
    """What stands between backticks is a command."""
    return joined(*(tag("code", part) if at % 2 else part for at, part in enumerate(text.split("`"))))


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", heading, scope="col") for heading in headings)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("table.plain", head, body)


def data_block(value: Any) -> Markup:
    """JSON for the page's script. Without "<", no name in it can end the block."""
    text = json.dumps(value, separators=(",", ":"), default=vars).replace("<", "\\u003c")
    return tag("script", Markup(text), type="application/json")

"""The report as one self-contained HTML page, without scripts."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from pathlib import Path

from lowtide.report import text
from lowtide.report.document import document
from lowtide.report.drawing import colour_class, draw
from lowtide.report.text import Data


class _Markup(str):
    """Text that is HTML already."""


def _table(title: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        shown = (cell if isinstance(cell, _Markup) else escape(str(cell)) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in shown)}</tr>\n"

    body = "".join(row("td", cells) for cells in rows)
    return f"<h2>{title}</h2><table>{row('th', headings)}{body}</table>" if rows else ""


def _swatch(partition: int | None) -> _Markup:
    label = "host" if partition is None else partition
    return _Markup(f'<span class="swatch {colour_class(partition)}">{label}</span>')


def _tables(data: Data) -> list[str]:
    partitions = [
        (_swatch(number), part["backend"], part["operations"], text.byte_size(part["payload_bytes"]))
        for number, part in enumerate(data["partitions"])
    ]
    if on_host := sum(node["partition"] is None and node["op"] != "input" for node in data["graph"]):
        partitions.append((_swatch(None), "stock kernels", on_host, ""))
    fallbacks = [
        (_Markup(f'<a href="#node{entry["node"]}">{escape(text.origin(entry))}</a>'), entry["limit"], entry["remedy"])
        for entry in data["fallbacks"]
    ]
    tensors = [(side, each["name"], each["type"]) for side in ("input", "output") for each in data[f"{side}s"]]
    tensors += [("state", each["name"], each["type"]) for each in data["state"]]
    rewrites = [(text.origin(entry), entry["limit"], ", ".join(entry["rules"])) for entry in data["rewrites"]]
    widened = [(text.origin(it), it["tensor"], it["dtype"]) for it in (data["accuracy"] or {}).get("widened", ())]
    return [
        _table("Partitions", ("Number", "Runs on", "Operations", "Payload"), partitions),
        _table("Fallbacks", ("Layer", "Limit", "What to change"), fallbacks),
        _table("Widened for accuracy", ("Layer", "Tensor", "Type"), widened),
        _table("Inputs and outputs", ("", "Name", "Type"), tensors),
        _table("Host kernels", ("Kernel", "Calls"), list(data["host_kernels"].items())),
        _table("Rewrites", ("Layer", "Limit", "Rules"), rewrites),
    ]


def render(data: Data) -> str:
    title = f"{data['target']}, {data['precision']}"
    estimates = data["estimates"] and f"Estimates: {text.estimates(data['estimates'])}"
    accuracy = data["accuracy"] and text.accuracy(data["accuracy"])
    facts = filter(None, [text.headline(data), accuracy, f"Memory: {text.memory(data)}", estimates, data["note"]])
    paragraphs = "".join(f"<p>{escape(fact)}</p>" for fact in facts)
    main = f"<main><h1>{escape(title)}</h1>{paragraphs}\n{''.join(_tables(data))}</main>"
    style = Path(__file__).with_suffix(".css").read_text()
    return document(f"Lowtide report: {title}", style, f"{main}\n<figure>{draw(data['graph'])}</figure>")

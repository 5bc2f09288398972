"""The report as one self-contained HTML page. The verdict and the lists are HTML, and a script draws the layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

from lowtide.report import cards, groups, text, verdict
from lowtide.report.blocks import families, fold
from lowtide.report.document import document
from lowtide.report.markup import Markup, data_block, joined, table, tag
from lowtide.report.measures import layer_measures, memory_measures
from lowtide.report.schema import Data
from lowtide.report.timing import Profile, Schedule, Timing, timed_layers, timing
from lowtide.report.verdict import Grade
from lowtide.report.wording import byte_size, counted, layer_name

_SCRIPTS = ("elements", "figures", "table", "layout", "graph", "memory", "explorer")  # each needs those before it


class Subject(NamedTuple):
    """All that is known of one method."""

    data: Data
    schedule: Schedule | None
    profile: Profile | None


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def render(methods: Mapping[str, Subject], program: str) -> str:
    """The page opens on the method with the worst verdict."""
    worst = max(methods, key=lambda name: verdict.grade(methods[name].data))
    data = methods[worst].data
    title = ", ".join(filter(None, [program, data["target"], data["precision"]]))
    tabs = (
        tag("button", cards.mark(verdict.grade(subject.data)), name, aria_pressed=str(name == worst).lower())
        for name, subject in methods.items()
    )
    header = tag(
        "header",
        tag("h1", tag("span", "Lowtide report "), title),
        tag("nav.switch", *tabs, aria_label="Methods") if len(methods) > 1 else None,
    )
    parts = (tag("article", *_method(it), hidden=None if name == worst else "") for name, it in methods.items())
    script = "".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return document(f"Lowtide report: {title}", _asset("page.css"), joined(header, tag("main", *parts)), script)


def _method(subject: Subject) -> Iterator[Markup]:
    data, time, items = subject.data, timing(*subject), fold(subject.data["layers"])
    layers = _described(data, timed_layers(*subject), families(data["layers"], items))
    yield cards.banner(data)
    yield cards.cards(data, layers, time)
    if data["note"]:
        yield tag("p.about", f"Note: {data['note']}.")
    if data["fallbacks"]:
        rows = [(cards.fallback_link(data, it, *_places(it)), it.limit, it.answer) for it in groups.fallbacks(data)]
        yield tag("section.fallbacks", tag("h2", "Fallbacks"), table(("Layers", "Limit", "What to change"), rows))
    yield Markup(_asset("explorer.html"))
    yield from _lists(data)
    yield data_block(
        {
            "layers": [{key: value for key, value in layer.items() if value is not None} for layer in layers],
            "items": items,
            "measures": layer_measures(data, layers, time),
            "memory": memory_measures(data, layers, subject.schedule),
            "focus": _focus(data, layers, time),
        }
    )


def _described(data: Data, layers: list[Data], family_names: list[str]) -> list[Data]:
    """The layers, each with its names, where it runs, and why if that is the host."""
    reasons = {data["graph"][it["node"]]["layer"]: f"{it['limit']}: {it['remedy']}" for it in data["fallbacks"]}

    def place(at: int, layer: Data) -> str:
        if at in reasons:
            return "fallback"
        if layer["op"] == "input":
            return "input"
        return "host" if layer["partition"] is None else f"partition {layer['partition']}"

    return [
        layer
        | {"number": at, "name": layer_name(layer), "family": family_names[at]}
        | {"place": place(at, layer), "fallback": reasons.get(at)}
        for at, layer in enumerate(layers)
    ]


def _focus(data: Data, layers: list[Data], time: Timing) -> str:
    """The figure that the page starts with."""
    for key in ("error_share", "snr_db") if verdict.accuracy(data).grade > Grade.GOOD else ():
        if any(layer[key] is not None for layer in layers):
            return key
    return "place" if data["fallbacks"] or not verdict.leaders(layers, time.key) else time.key


def _places(group: groups.Group) -> Iterator[Markup]:
    return (tag("span.place", place) for place in group.places)


def _lists(data: Data) -> Iterator[Markup]:
    partitions = [
        (numbers, it["backend"], it["operations"], byte_size(it["payload_bytes"]), text.estimates(it["estimates"]))
        for numbers, it in groups.partitions(data)
    ]
    rewrites = [(joined(*_places(group)), group.limit, group.answer) for group in groups.rewrites(data)]
    accuracy = data["accuracy"] or {"widened": [], "outputs": {}}
    outputs = [(name, f"{snr:.1f} dB") for name, snr in accuracy["outputs"].items()]
    lists: list[tuple[str, str, Sequence[str], Sequence[Sequence[object]]]] = [
        ("Accuracy of each output", "", ("Output", "Signal to noise"), outputs if len(outputs) > 1 else []),
        (
            "Widened for accuracy",
            counted(len(accuracy["widened"]), "tensor"),
            ("Type", "Tensor", "Layers"),
            groups.widened(data),
        ),
        (
            "Rewrites",
            f"{len(data['rewrites']):,}, of {counted(len(rewrites), 'kind')}",
            ("Layers", "Limit", "Rules"),
            rewrites,
        ),
        (
            "Partitions",
            counted(len(data["partitions"]), "delegate call"),
            ("Number", "Backend", "Operations", "Payload", "Estimates"),
            partitions,
        ),
        (
            "Host kernels",
            counted(sum(data["host_kernels"].values()), "call"),
            ("Kernel", "Calls"),
            list(data["host_kernels"].items()),
        ),
        ("Inputs, outputs and state", "", ("Role", "Name", "Type"), groups.tensors(data)),
    ]
    for title, count, headings, rows in lists:
        if rows:
            yield tag("details", tag("summary", title, " ", tag("span", count)), table(headings, rows))

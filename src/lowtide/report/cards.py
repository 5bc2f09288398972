"""The top of the page: the verdict, and a card for each finding with the layers that matter most to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowtide.report import groups, verdict
from lowtide.report.markup import Markup, breakable, joined, tag, with_code
from lowtide.report.measures import share_provenance
from lowtide.report.schema import Data
from lowtide.report.timing import Timing
from lowtide.report.verdict import Finding, Grade
from lowtide.report.wording import byte_size, large_count

_MARKS = {Grade.GOOD: "✓", Grade.DOUBTFUL: "!", Grade.BAD: "✕"}
_MOST_CAUSES = 3
_LEAST_FAMILY = 5  # so many repeats of a layer are ranked as one
_UNPLACED = 0.005  # a smaller share of the time that belongs to no layer is not worth a word


def mark(grade: Grade) -> Markup | None:
    name = grade.name.lower()
    return tag(f"span.mark.{name}", _MARKS[grade], role="img", aria_label=name) if grade else None


def banner(data: Data) -> Markup:
    grade, sentence = verdict.grade(data), verdict.sentence(data)
    return tag(f"p.verdict.{grade.name.lower()}", mark(grade), f"{sentence[0].upper()}{sentence[1:]}.")


def cards(data: Data, layers: list[Data], time: Timing) -> Markup:
    return tag(
        "div.cards",
        _card("Accuracy", verdict.accuracy(data), _culprits(data, layers)),
        _card("Fallbacks", verdict.fallbacks(data), _causes(data)),
        _memory_card(data, layers),
        _time_card(layers, time),
    )


def fallback_link(data: Data, group: groups.Group, *children: object) -> Markup:
    return _link(data["graph"][group.entries[0]["node"]]["layer"], *children)


def _link(at: int | None, *children: object) -> Markup:
    return joined(*children) if at is None else tag("button.link", *children, data_layer=at)


def _card(title: str, finding: Finding, ranking: Markup | None) -> Markup:
    return tag(
        f"section.card.{finding.grade.name.lower()}",
        tag("h2", title, mark(finding.grade)),
        tag("p.figure", finding.figure),
        tag("p", finding.explanation),
        tag("p.advice", with_code(finding.advice)) if finding.advice else None,
        ranking,
    )


def _ranking(caption: str, entries: list[tuple[Markup, str, float]]) -> Markup | None:
    """An entry is a name, a figure and the length of its bar."""
    bars = [tag("li", name, tag("span", figure), style=f"--share:{share:.1%}") for name, figure, share in entries]
    return tag("div.ranking", tag("h3", caption), tag("ol", *bars)) if bars else None


def _leaders(caption: str, rows: list[Data], key: str, total: float, shown: Callable[[Any], str]) -> Markup | None:
    found = (rows[at] for at in verdict.leaders(rows, key))
    return _ranking(
        caption, [(_link(it["number"], breakable(it["name"])), shown(it[key]), it[key] / (total or 1)) for it in found]
    )


def _by_family(layers: list[Data], key: str) -> list[Data]:
    """Otherwise the largest layers of a language model would be three of thirty that are the same."""
    rows: list[Data] = []
    for alike in groups.grouped((it for it in layers if it[key]), lambda it: (it["family"], it["op"], it["source"])):
        whole = max(alike, key=lambda it: it[key]) | {"name": alike[0]["family"], key: sum(it[key] for it in alike)}
        rows += [whole] if len(alike) >= _LEAST_FAMILY else alike
    return rows


def _culprits(data: Data, layers: list[Data]) -> Markup | None:
    if verdict.leaders(layers, "error_share"):
        return _leaders(f"Shares of the error, {share_provenance(data)}", layers, "error_share", 1, "{:.0%}".format)
    rounding = [layer for layer in layers if not layer["precision"].startswith("float")]
    most = max((layer["drop_db"] or 0 for layer in rounding), default=0)
    return _leaders("Largest drops in signal to noise", rounding, "drop_db", most, "{:.1f} dB".format)


def _causes(data: Data) -> Markup | None:
    entries = [
        (fallback_link(data, it, it.limit), f"{len(it.entries):,}", len(it.entries) / len(data["fallbacks"]))
        for it in groups.fallbacks(data)[:_MOST_CAUSES]
    ]
    return _ranking("Most common causes", entries)


def _memory_card(data: Data, layers: list[Data]) -> Markup:
    finding, peak = verdict.memory(data), max((layer["planned_bytes"] or 0 for layer in layers), default=0)
    if peak and "sram_bytes" not in data["estimates"]:
        planned = f"Lowtide's plan for one thread has at most {byte_size(peak)} of working memory in use."
        finding = finding._replace(explanation=f"{planned} {finding.explanation}")
    rows, total = _by_family(layers, "weight_bytes"), data["memory"]["weight_bytes"]
    return _card("Memory", finding, _leaders("Largest weights", rows, "weight_bytes", total, byte_size))


def _time_card(layers: list[Data], time: Timing) -> Markup | None:
    if not (total := time.total):
        return None
    unplaced = 1 - sum(layer[time.key] or 0 for layer in layers) / total
    remark = f" Of this, {unplaced:.0%} belongs to no single layer." if _UNPLACED < unplaced < 1 else ""
    figure = f"{total * 1000:,.3f} ms" if time.key == "seconds" else large_count(total)
    slowest = _leaders("Largest shares", _by_family(layers, time.key), time.key, total, lambda it: f"{it / total:.1%}")
    return _card(time.title, Finding(Grade.NEUTRAL, "", figure, time.provenance + remark, time.advice), slowest)

"""Outcomes as a matrix of operator variant by flow: as text, JSON, Markdown and a page."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from importlib.resources import files
from itertools import groupby
from typing import Any

from lowtide.report.document import document
from lowtide.report.markup import Markup, joined, tag
from lowtide.testing.conformance.outcome import MEANINGS, Outcome, Status

_LONGEST_TOOLTIP = 600  # characters of a reason


def _counts(outcomes: Iterable[Outcome]) -> dict[Status, int]:
    counted = Counter(outcome.status for outcome in outcomes)
    return {status: counted[status] for status in MEANINGS}


def _worst(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=lambda outcome: list(MEANINGS).index(outcome.status))


class Matrix:
    def __init__(self, outcomes: Sequence[Outcome], seed: int) -> None:
        self.outcomes, self.seed = outcomes, seed
        self.flows = list(dict.fromkeys(outcome.trial.flow for outcome in outcomes))
        self.variants = sorted({outcome.trial.case.name for outcome in outcomes}, key=str.lower)
        self.cells: dict[Any, list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            self.cells[outcome.trial.case.name, outcome.trial.flow].append(outcome)
        self.totals = {flow: _counts(o for o in outcomes if o.trial.flow == flow) for flow in self.flows}
        self.minimal = [outcome.minimal for outcome in outcomes if outcome.minimal]

    def to_text(self) -> str:
        lines = []
        for outcome in self.minimal:
            comment = f"{outcome.trial.flow} is wrong on {outcome.trial.case}\n{outcome.detail}"
            lines += [*(f"# {line}" for line in comment.splitlines()), outcome.trial.as_test()]
        lines.append(f"{'flow':22}" + "".join(f"{status:>11}" for status in MEANINGS))
        for flow, counts in self.totals.items():
            lines.append(f"{flow.name:22}" + "".join(f"{count:11}" for count in counts.values()))
        return "\n".join(lines)

    def to_json(self) -> str:
        totals = {flow.name: counts for flow, counts in self.totals.items()}
        results = [outcome.to_dict() for outcome in self.outcomes]
        return json.dumps({"seed": self.seed, "totals": totals, "results": results}, indent=1)

    def to_markdown(self) -> str:
        """Each cell is the worst outcome. Variants with equal rows share one."""
        rows: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for variant in self.variants:
            cells = (self.cells[variant, flow] for flow in self.flows)
            rows[tuple(_worst(cell).status if cell else "" for cell in cells)].append(variant)
        return "\n".join(
            [
                "# Operator support\n",
                "`make support` writes this page, with `lowtide conformance`. A cell is its cases' worst outcome.",
                "It is empty where the cases hold NaN or infinities, which have no integer form.\n",
                *(f"- **{status}**: {meaning}." for status, meaning in MEANINGS.items()),
                "",
                f"| Operator variants | {' | '.join(flow.name.replace(':', ' ') for flow in self.flows)} |",
                "|---" * (len(self.flows) + 1) + "|",
                *(f"| {', '.join(variants)} | {' | '.join(row)} |" for row, variants in rows.items()),
                "",
            ]
        )

    def to_html(self) -> str:
        totals = _counts(self.outcomes)
        legend = (
            tag("li", tag(f"span.{status}", status), " ", tag("b", f"{totals[status]:,}"), f" {meaning}")
            for status, meaning in MEANINGS.items()
        )
        about = (
            f"{len(self.outcomes):,} runs from seed {self.seed}. A cell shows its cases' worst outcome, and how many "
            "had it. Point at it for the reason."
        )
        body = joined(
            tag("h1", "Lowtide conformance"),
            tag("p", about),
            tag("ul", *legend),
            tag("h2", "Smallest failing cases") if self.minimal else None,
            *map(_failure, self.minimal),
            self._table(),
        )
        style = files(__package__).joinpath("matrix.css").read_text(encoding="utf-8")
        return document("Lowtide conformance", style, body)

    def _table(self) -> Markup:
        targets = (tag("th", name, colspan=len(list(own))) for name, own in groupby(self.flows, lambda it: it.target))
        head = tag(
            "thead",
            tag("tr", tag("th", "Operator variant", rowspan=2), *targets),
            tag("tr", *(tag("th", flow.precision) for flow in self.flows)),
        )
        rows = (
            tag("tr", tag("th", variant), *(_cell(self.cells[variant, flow]) for flow in self.flows))
            for variant in self.variants
        )
        return tag("table", head, tag("tbody", *rows))


def _failure(outcome: Outcome) -> Markup:
    summary = tag("summary", f"{outcome.trial.flow}: {outcome.trial.case}")
    return tag("details", summary, tag("pre", outcome.detail), tag("pre", outcome.trial.as_test()))


def _cell(outcomes: Sequence[Outcome]) -> Markup:
    if not outcomes:
        return tag("td")
    worst, counts = _worst(outcomes), _counts(outcomes)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    title = f"{summary}\n{worst.trial.case}\n{worst.detail[:_LONGEST_TOOLTIP]}".strip()
    share = tag("small", f"{counts[worst.status]}/{len(outcomes)}") if len(outcomes) > 1 else None
    return tag(f"td.{worst.status}", worst.status, share, title=title)

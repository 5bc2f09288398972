"""Outcomes as a matrix of operator variant by flow: as text, JSON, Markdown and a page."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from itertools import groupby
from typing import Any

from lowtide.report.document import document
from lowtide.testing.conformance.outcome import MEANINGS, Outcome, Status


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
        targets = [(target, len(list(flows))) for target, flows in groupby(self.flows, lambda flow: flow.target)]
        heads = "".join(f'<th colspan="{span}">{escape(target)}</th>' for target, span in targets)
        precisions = "".join(f"<th>{escape(flow.precision)}</th>" for flow in self.flows)
        totals = _counts(self.outcomes)
        legend = "".join(
            f'<li><span class="{status}">{status}</span> <b>{totals[status]:,}</b> {meaning}</li>'
            for status, meaning in MEANINGS.items()
        )
        failures = "".join(
            f"<details><summary>{escape(f'{outcome.trial.flow}: {outcome.trial.case}')}</summary>"
            f"<pre>{escape(outcome.detail)}</pre><pre>{escape(outcome.trial.as_test())}</pre></details>"
            for outcome in self.minimal
        )
        rows = "\n".join(
            f"<tr><th>{escape(variant)}</th>{''.join(_cell(self.cells[variant, flow]) for flow in self.flows)}</tr>"
            for variant in self.variants
        )
        body = (
            "<h1>Lowtide conformance</h1>\n"
            f"<p>{len(self.outcomes):,} runs from seed {self.seed}. A cell shows its cases' worst outcome, and how "
            f"many had it. Point at it for the reason.</p>\n<ul>{legend}</ul>\n"
            + (f"<h2>Smallest failing cases</h2>{failures}\n" if failures else "")
            + f'<table><thead><tr><th rowspan="2">Operator variant</th>{heads}</tr><tr>{precisions}</tr></thead>\n'
            f"<tbody>{rows}</tbody></table>"
        )
        return document("Lowtide conformance", files(__package__).joinpath("matrix.css").read_text(), body)


def _cell(outcomes: Sequence[Outcome]) -> str:
    if not outcomes:
        return "<td></td>"
    worst, counts = _worst(outcomes), _counts(outcomes)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    title = escape(f"{summary}\n{worst.trial.case}\n{worst.detail[:600]}".strip())
    share = f"<small>{counts[worst.status]}/{len(outcomes)}</small>" if len(outcomes) > 1 else ""
    return f'<td class="{worst.status}" title="{title}">{worst.status}{share}</td>'

"""The report of a program with several methods."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from lowtide.ir.signature import DEFAULT_METHOD
from lowtide.report import Report, page


class MethodsReport(Report):
    """Its text and its page have a part for each method. Its other keys are those of `forward`, or the first."""

    def __init__(self, reports: Mapping[str, Report]) -> None:
        super().__init__(reports.get(DEFAULT_METHOD, next(iter(reports.values()))).to_dict())
        self._reports = reports

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"methods": {name: report.to_dict() for name, report in self._reports.items()}}

    def to_html(self, name: str = "") -> str:
        return page.render({method: report._subject() for method, report in self._reports.items()}, name)

    def _sections(self, text: Callable[[Report], str]) -> str:
        return "\n".join(f"Method {name!r}:\n{textwrap.indent(text(it), '  ')}" for name, it in self._reports.items())

    def summary(self) -> str:
        return self._sections(Report.summary)

    def __str__(self) -> str:
        return self._sections(str)

    __repr__ = summary

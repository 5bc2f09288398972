"""What runs where and why, how accurate it is, and what it costs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from lowtide.errors import LowtideError
from lowtide.report import page, text
from lowtide.report.schema import checked
from lowtide.report.timing import Profile, Schedule


class Report:
    """`str` gives it in full, and `summary` in a few lines that still name every fallback and each widened layer."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = checked(data)
        self._estimate: Callable[[], Schedule | None] = _no_schedule
        self._profile: Profile | None = None

    def with_estimate(self, estimate: Callable[[], Schedule | None]) -> Report:
        """Planning kernels takes time, so `estimate` is called only for the page."""
        other = copy.copy(self)
        other._estimate = estimate
        return other

    def with_profile(self, profile: Profile) -> Report:
        other = copy.copy(self)
        other._profile = profile
        return other

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._data)

    def to_html(self, name: str = "") -> str:
        """One self-contained page: the verdict, the layers, the graph and the memory. `name` goes in its title."""
        return page.render({"": self._subject()}, name)

    def _subject(self) -> page.Subject:
        try:
            schedule = self._estimate()
        except LowtideError:  # such as a file that has gone since it was loaded; the rest of the page still holds
            schedule = None
        return page.Subject(self._data, schedule, self._profile)

    def summary(self) -> str:
        return text.summary(self._data)

    def __str__(self) -> str:
        return text.full(self._data)

    __repr__ = summary


def _no_schedule() -> None:
    return None

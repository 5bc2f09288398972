"""What a data set shows sample by sample: the worst ones, and how often a classifier is right."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lowtide.datasets import Call, DataSet
from lowtide.datasets.classes import Numbering, class_scores, number_folders
from lowtide.quantize.layer_errors import signal_to_noise
from lowtide.report.wording import counted

_WORST_SHOWN = 5


class _Scored(NamedTuple):
    snr: float  # of its worst output, in decibels
    name: str
    classes: tuple[int, int] | None  # the compiled program's and the float model's


class Scores:
    def __init__(self, data: DataSet, class_names: Sequence[str] | None) -> None:
        self._data, self._class_names = data, class_names
        self._worst: list[_Scored] = []
        self._answers: Counter[tuple[str | int | None, int, int]] = Counter()  # by label, our class and theirs
        self._class_count = self._samples = 0
        self.worst_inputs: list[np.ndarray] = []

    def add(self, call: Call, ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> None:
        for row, sample in enumerate(call.samples):
            pairs = [(call.part(a, row), call.part(b, row)) for a, b in zip(ours, theirs, strict=True)]
            snr = min((signal_to_noise(a, b) if a.shape == b.shape else -math.inf for a, b in pairs), default=math.inf)
            classes = self._classes(*pairs[0]) if pairs else None
            if classes:
                self._answers[sample.label, *classes] += 1
            if not self._worst or snr < self._worst[0].snr:
                self.worst_inputs = call.arrays
            self._worst = sorted([*self._worst, _Scored(snr, sample.name, classes)], key=lambda it: it.snr)
            del self._worst[_WORST_SHOWN:]
            self._samples += 1

    def _classes(self, actual: np.ndarray, expected: np.ndarray) -> tuple[int, int] | None:
        ours, theirs = class_scores(actual), class_scores(expected)
        if ours is None or theirs is None:
            return None
        self._class_count = len(theirs)
        return int(ours.argmax()), int(theirs.argmax())

    @property
    def _is_classifier(self) -> bool:
        """A vector of outputs may be anything, unless the samples are images or have classes."""
        return bool(self._answers) and (self._data.has_images or any(it[0] is not None for it in self._answers))

    def lines(self) -> Iterator[str]:
        if self._is_classifier:
            yield from self._top_1()
            same = sum(count for (_, ours, theirs), count in self._answers.items() if ours == theirs)
            yield f"The same class as float: {same / self._samples:.1%} ({same:,} of {self._samples:,})"
        if self._samples > 1:
            yield "The worst samples:"
            for snr, name, classes in self._worst:
                differs = self._is_classifier and classes and classes[0] != classes[1]
                change = ", class {} for float's {}".format(*classes) if differs and classes else ""
                yield f"  {name}: {snr:.1f} dB{change}"

    def _top_1(self) -> Iterator[str]:
        labels = {label for label, _, _ in self._answers if label is not None}
        if not labels:
            return
        if folders := sorted(label for label in labels if isinstance(label, str)):
            # A class without images still has its place in the order.
            every = self._data.class_folders
            numbering = number_folders(
                every if len(every) == self._class_count else folders, self._class_count, self._class_names
            )
        elif all(isinstance(label, int) and 0 <= label < self._class_count for label in labels):
            numbering = Numbering({}, "classes from the array of labels")
        else:
            yield f"No top-1: the labels do not all lie from 0 to {self._class_count - 1:,}"
            return
        if folders and not numbering.numbers:
            yield f"No top-1: {numbering.basis}"
            return
        total = compiled = original = 0
        for (label, ours, theirs), count in self._answers.items():
            if label is not None:
                truth = numbering.numbers[label] if isinstance(label, str) else label
                total += count
                compiled += count * (ours == truth)
                original += count * (theirs == truth)
        figures = f"float {original / total:.1%}, compiled {compiled / total:.1%}"
        yield f"Top-1: {figures} ({counted(total, 'sample')}; {numbering.basis})"

"""Puts one case through the tester."""

from __future__ import annotations

import traceback
import warnings
from typing import Any

from lowtide import compiler
from lowtide.errors import UnsupportedError
from lowtide.testing.cases import Case
from lowtide.testing.conformance.outcome import Outcome, Trial
from lowtide.testing.tester import Tester

_latest: dict[str, tuple[Any, Any, Any]] = {}


def _exported(case: Case) -> tuple[Any, Any, Any]:
    """Exporting takes longer than compiling, so the flows that a case meets in a row share it."""
    if (source := case.source()) not in _latest:
        model, inputs = case.build()
        _latest.clear()
        _latest[source] = model, inputs, compiler.export(model, inputs)
    return _latest[source]


def attempt(trial: Trial) -> Outcome:
    warnings.simplefilter("ignore")
    try:
        model, inputs, exported = _exported(trial.case)
        tester = Tester(model, inputs, trial.flow, rewrites=trial.rewrites)
        tester.exported, tester.seed = exported, trial.case.seed
        try:
            tester.export().to_edge_transform_and_lower().to_executorch()
        except UnsupportedError as error:
            return Outcome(trial, "refused", str(error))
        tester.serialize().run_method_and_compare_outputs(reference=trial.reference)
    except AssertionError as error:
        return Outcome(trial, "wrong", str(error) or traceback.format_exc(limit=-2))
    except Exception:
        return Outcome(trial, "wrong", traceback.format_exc(limit=-2))
    if fallbacks := tester.placement.fallbacks:
        return Outcome(trial, "fallback", "\n".join(dict.fromkeys(map(str, fallbacks.values()))))
    rules = dict.fromkeys(rule for rewrite in tester.placement.rewrites for rule in rewrite.rules)
    return Outcome(trial, "rewritten" if rules else "delegated", ", ".join(rules))

"""Judges for conformance that misbehave on some cases. Workers import them by name."""

import os
import time

from lowtide.testing.conformance.outcome import Outcome


def crashing_or_hanging(trial):
    (length,) = trial.case.inputs[0].shape
    if trial.case.name == "hangs":
        time.sleep(600)
    if trial.case.name == "crashes" and length >= 5:
        os.abort()
    return Outcome(trial, "delegated")

"""TOSA 1.0, in its FP profile for float models and its INT profile for quantized ones."""

from __future__ import annotations

from lowtide.ir import Graph
from lowtide.targets.base import Payload, Target
from lowtide.targets.tosa.common import Folder, Keep, tosa_target
from lowtide.targets.tosa.support import ALL_DTYPES, INTEGER_DTYPES, Support

_FP = Support("TOSA", ALL_DTYPES)
_INT = Support("TOSA's INT profile", INTEGER_DTYPES)


def target(name: str, precision: str, *, intermediates: Folder = None) -> Target:
    return tosa_target(name, _FP if precision == "float" else _INT, _payload, intermediates)


def _payload(tosa: bytearray, graph: Graph, keep: Keep) -> Payload:
    return Payload("TOSABackend", tosa)

"""A flow is a target at a precision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from lowtide.errors import VendorError
from lowtide.targets import FLOAT_PRECISIONS, TARGETS, choose_precision, listing

if TYPE_CHECKING:
    from lowtide.testing.tester import Tester

# An Ethos-U's other sizes differ only in speed.
_ETHOS_U_SAMPLES = ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256")
# These change only how a layer's weights are stored, so on most operators they would repeat the float flow.
_WEIGHT_PRECISIONS = ("bfloat16", "w8", "w4")


@dataclass(frozen=True)
class Flow:
    target: str
    precision: str

    __test__: ClassVar[bool] = False

    @classmethod
    def parse(cls, text: str) -> Flow:
        """`TARGET:PRECISION`, or `TARGET` for its default precision. It must be installed."""
        target, _, precision = text.partition(":")
        entry = listing(target)
        if not entry.is_installed:
            raise VendorError(f"flow {text} needs a package that is not installed: {entry.remedy}")
        return cls(target, choose_precision(target, precision or None))

    @property
    def name(self) -> str:
        return f"{self.target}:{self.precision}"

    @property
    def quantize(self) -> bool:
        return self.precision not in FLOAT_PRECISIONS

    @property
    def is_delegated(self) -> bool:
        return self.target != "portable"

    def tester(self, model: Any, example_inputs: Any = None, **options: Any) -> Tester:
        from lowtide.testing.tester import Tester

        return Tester(model, example_inputs, self, **options)

    def __str__(self) -> str:
        return self.name


def installed_flows() -> list[Flow]:
    """Every target that compiles and runs here, in float and in integers, with one size of each Ethos-U."""
    return [
        Flow(name, precision)
        for name, entry in TARGETS.items()
        if (name in _ETHOS_U_SAMPLES or not name.startswith("ethos-u")) and entry.is_installed
        for precision in entry.precisions
        if precision not in _WEIGHT_PRECISIONS
    ]

"""The errors that a user can cause."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager

MIN_SNR = 10.0  # decibels; by default, a quantized result below this is an `AccuracyError`
CALIBRATION_IMAGES = 256  # that are drawn from a folder by default; each further one takes as long, and adds little


class LowtideError(Exception):
    """Base of every error that a user can cause. Its message names the cause and the remedy."""


class UnsupportedError(LowtideError):
    """The model needs something that the chosen target cannot run."""


class InputError(LowtideError):
    """An input's count, shape, dtype or values do not suit the program."""


class CalibrationError(InputError):
    """The data to quantize with is missing or unusable."""


class AccuracyError(LowtideError):
    """The quantized model would be unusable."""


class StateError(LowtideError):
    """An earlier call failed and may have left the model's state half written, so it needs `reset`."""


class FormatError(LowtideError):
    """A file is damaged, foreign, too new or past a limit."""


class VendorError(LowtideError):
    """A vendor's tool is missing or failed."""


class HarnessError(LowtideError):
    """A test misuses `lowtide.testing`: a stage out of order, an unknown operator, an argument that means nothing."""


class GraphError(LowtideError):
    """A node breaks its operator's type rule."""


class LowtideWarning(UserWarning):
    """The work goes on, but not in the way that the user may think."""


@contextmanager
def naming_method(name: str, methods: Sized) -> Iterator[None]:
    """Where there are several methods, an error says which one it is about."""
    try:
        yield
    except LowtideError as error:
        if len(methods) > 1:
            error.args = (f"method {name!r}: {error}",)
        raise

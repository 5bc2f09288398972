"""How the simulator stops."""

from __future__ import annotations

from lowtide.errors import FormatError


class StreamError(FormatError):
    """A command stream does something that an NPU may not, or whose result the simulator does not know."""


class MissingWaitError(StreamError):
    """A transfer and another operation may use the same memory at once."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise StreamError(fault)

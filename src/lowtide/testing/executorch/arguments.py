"""Arguments of ExecuTorch's that mean nothing here are errors, so that a test never checks less than it says."""

from __future__ import annotations

from lowtide.errors import HarnessError


def refuse(**arguments: object) -> None:
    """Each value is `None` or otherwise false unless the test asked for something."""
    if given := [name for name, value in arguments.items() if value]:
        raise HarnessError(f"Lowtide cannot honour {', '.join(given)}: remove it from the test")

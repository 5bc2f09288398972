"""Arguments of ExecuTorch's that mean nothing here are errors, so that a test never checks less than it says."""

from __future__ import annotations

from collections.abc import Mapping

from lowtide.errors import HarnessError

_ANYWAY = {
    **dict.fromkeys(("compare_outputs", "compare_tosa_ref_model_outputs", "fold_quantize", "set_global"), True),
    **dict.fromkeys(("is_dynamic", "is_qat", "preserve_io_quantization"), False),
    **dict.fromkeys(("artifact_dir", "statistics_callback", "tosa_debug_mode", "transform_passes"), None),
}


def refuse(**arguments: object) -> None:
    """Each value is `None` or otherwise false unless the test asked for something."""
    if given := [name for name, value in arguments.items() if value]:
        raise HarnessError(f"Lowtide cannot honour {', '.join(given)}: remove it from the test")


def refuse_unknown(options: Mapping[str, object]) -> None:
    """Of the arguments that a preset does not name, accept only those that ask for what Lowtide does anyway."""
    refuse(**{name: name not in _ANYWAY or value != _ANYWAY[name] for name, value in options.items()})

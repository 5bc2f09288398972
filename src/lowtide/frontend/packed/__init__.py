"""Models whose weights torchao or PT2E has quantized, and whose activations are float or quantized as they come."""

from lowtide.frontend.packed import importers  # noqa: F401 (fills the table)
from lowtide.frontend.packed.int4 import PlainInt4Layers
from lowtide.frontend.packed.layers import pack_layers
from lowtide.frontend.packed.weights import held_weight

__all__ = ["PlainInt4Layers", "held_weight", "pack_layers"]

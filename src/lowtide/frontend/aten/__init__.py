"""The importers of ATen operators, by family. Importing a family's module fills the table."""

from lowtide.frontend.aten import (  # noqa: F401
    activations,
    arithmetic,
    bags,
    bits,
    boxes,
    complex_arithmetic,
    convolution,
    creation,
    indexing,
    matrices,
    movement,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    sampling,
    selection,
    sequences,
    singular,
    special,
    spectra,
    statistics,
    transposed,
    updates,
    windows,
)  # fmt: skip
from lowtide.frontend.aten.complex_table import has_complex, with_complex_importer
from lowtide.frontend.aten.table import IMPORTERS, Declined, Operator, TrainingMode, describe, imports

__all__ = [
    "IMPORTERS", "Declined", "Operator", "TrainingMode", "describe", "has_complex", "imports", "with_complex_importer",
]  # fmt: skip

"""From PyTorch to the IR. This package imports torch."""

from lowtide.frontend.capture import capture
from lowtide.frontend.methods import import_methods, import_program
from lowtide.frontend.program import Imported

__all__ = ["Imported", "capture", "import_methods", "import_program"]

"""From PyTorch to the IR. This package imports torch."""

from lowtide.frontend.capture import capture
from lowtide.frontend.program import Imported, import_methods, import_program

__all__ = ["Imported", "capture", "import_methods", "import_program"]

"""From stages to LLVM's text."""

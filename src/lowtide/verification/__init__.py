"""Comparing a compiled program with PyTorch: the results, and the error layer by layer."""

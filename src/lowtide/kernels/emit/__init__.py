"""The vocabulary that kernels are written in: LLVM values, loops, vector loads and mathematical functions."""

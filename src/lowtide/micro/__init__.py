"""The code generator for Cortex-M: integer kernels, weights in flash, and a workspace of few bytes."""

"""Rules that both the compiler's passes and the kernel generator apply. The generator runs where the passes do not."""

"""The cores, and a module for each instruction set."""

"""Turns a graph into vectorised machine code: fuse, place, tile, emit."""

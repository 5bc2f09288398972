"""From a graph to stages, as plain data."""

"""Graph-to-graph passes. What a target can do arrives as arguments."""

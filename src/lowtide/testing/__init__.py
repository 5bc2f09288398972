"""Tools for testing models and targets."""

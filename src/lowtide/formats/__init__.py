"""Bytes to and from plain records."""

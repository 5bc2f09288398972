"""Loading, validating and running programs."""

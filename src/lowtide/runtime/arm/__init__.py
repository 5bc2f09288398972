"""Runs the payloads of the Arm targets with the tools that Arm publishes, or on a simulator of the Ethos-U."""

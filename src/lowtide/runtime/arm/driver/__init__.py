"""The entry points of Arm's Ethos-U driver, for firmware that is built for the host. The simulator answers them."""

from pathlib import Path

FOLDER = Path(__file__).parent
"""It holds `ethosu_driver.h` and `ethosu_driver.c`, which take the place of Arm's in a build."""

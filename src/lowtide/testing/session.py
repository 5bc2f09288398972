"""What the pytest plugin tells the testers of the running session."""

from __future__ import annotations

import zlib
from dataclasses import dataclass


@dataclass
class Session:
    rewrites: bool = True
    dtypes: list[str] | None = None  # those that the command line names
    seed: int | None = None  # None outside pytest, where the random state is the caller's
    place: str = ""  # the test that is running, or the file that is being collected

    def reseed(self) -> None:
        """Give each test its own random numbers, whatever ran before it and on whichever worker."""
        if self.seed is not None:
            import torch

            torch.manual_seed(zlib.crc32(self.place.encode(), self.seed))


SESSION = Session()

"""How a photograph becomes a model's input. A program keeps this in its file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

from lowtide.errors import LowtideError

Fit = Literal["crop", "stretch", "pad"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]

_TIMM_FITS: dict[str, Fit] = {"center": "crop", "squash": "stretch", "border": "pad"}
_TIMM_CROP = 0.875  # for a network that states none
_LEAST_CROP = 0.1


@dataclass(frozen=True)
class Preprocessing:
    """An image is resized, cut to its centre and scaled to run from 0 to 1. The input is then `(image - mean) / std`.

    A uint8 input takes the pixels as they are, and so has no `mean` or `std`.
    """

    mean: Sequence[float] | float | None = None  # one number, or one for each channel
    std: Sequence[float] | float | None = None
    fit: Fit = "crop"  # for other proportions than the input's: cut the longer side, distort, or add borders
    crop: float = 1.0  # the share of each side that is kept, about the centre
    interpolation: Interpolation = "bilinear"
    size: Sequence[int] | None = None  # height and width, where the input's are dynamic; by default the largest

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            object.__setattr__(self, name, _numbers(name, getattr(self, name)))
        if (self.mean is None) != (self.std is None):
            raise LowtideError("give the mean and the standard deviation together, as in --mean 0.5 --std 0.5")
        if 0 in self.channels("std"):
            raise LowtideError(f"std is {self.std}, and pixels cannot be divided by zero")
        if any(abs(value) > 1 for value in self.channels("mean")):
            raise LowtideError(
                f"mean is {self.mean}, but pixels run from 0 to 1 here: divide both mean and std by 255, "
                "as in --mean 127.5/255 --std 127.5/255"
            )
        for name, choices in (("fit", get_args(Fit)), ("interpolation", get_args(Interpolation))):
            if getattr(self, name) not in choices:
                raise LowtideError(f"unknown {name} {getattr(self, name)!r}: choose {', '.join(choices)}")
        if not (isinstance(self.crop, Real) and _LEAST_CROP <= self.crop <= 1 / _LEAST_CROP):
            raise LowtideError(f"crop is {self.crop!r}: give the share of the image that is kept, such as 0.875")
        if self.size is not None:
            if not (isinstance(self.size, Sequence) and [type(n) for n in self.size] == [int, int]):
                raise LowtideError(f"size is {self.size!r}: give a height and a width")
            object.__setattr__(self, "size", tuple(self.size))

    def channels(self, name: Literal["mean", "std"]) -> tuple[float, ...]:
        """Empty where there is none."""
        return getattr(self, name) or ()

    @classmethod
    def of_model(cls, model: Any) -> Preprocessing | None:
        """What one of timm's networks was evaluated with. Any other model gives None."""
        config = getattr(model, "pretrained_cfg", None)
        if not isinstance(config, Mapping):
            return None
        try:
            fit, crop = _TIMM_FITS[config.get("crop_mode") or "center"], config.get("crop_pct") or _TIMM_CROP
            return cls(config["mean"], config["std"], fit, crop, config.get("interpolation") or "bicubic")
        except (KeyError, LowtideError):  # a wrapper's own settings must not stop a compile that reads no image
            return None

    def __str__(self) -> str:
        scaled = [f"{name} {','.join(f'{x:g}' for x in values)}" for name, values in self._scaling()]
        return ", ".join([*scaled, f"fit {self.fit}", f"crop {self.crop:g}", self.interpolation])

    def _scaling(self) -> list[tuple[str, tuple[float, ...]]]:
        return [] if self.mean is None else [("mean", self.channels("mean")), ("std", self.channels("std"))]


def _numbers(name: str, given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    try:
        values = (float(given),) if isinstance(given, Real) else tuple(map(float, given))
    except (TypeError, ValueError, OverflowError):
        values = ()
    if not values or isinstance(given, str) or not all(map(math.isfinite, values)):
        raise LowtideError(f"{name} is {given!r}: give one number, or one for each channel")
    return values

"""From one image file to one sample of a model's input."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from lowtide.datasets.made_up import least_shape
from lowtide.errors import InputError
from lowtide.ir import TensorType
from lowtide.ir.sizes import fits
from lowtide.runtime.preprocessing import Preprocessing

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WHITE, _WHITE_16_BITS = 255, 65535
_LONGEST = 16  # times the input's side. A thinner strip is cut before it is enlarged, which would take gigabytes.
_TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImageInput:
    """A model's input, seen as a batch of images."""

    type: TensorType
    preprocessing: Preprocessing
    batch: int
    channels: int
    size: tuple[int, int]  # width and height, in Pillow's order
    has_channels_last: bool

    @classmethod
    def of(cls, name: str, type: TensorType, preprocessing: Preprocessing) -> ImageInput:
        """Raises `InputError` unless images can serve for it."""
        shape = type.max_sizes[-3:]
        is_real = type.real.is_float
        if (
            type.rank not in (3, 4)
            or not _MODES.keys() & {shape[0], shape[2]}
            or not (is_real or type.dtype == "uint8")
        ):
            raise InputError(
                f"input {name} is {type}, so images cannot serve for it: they need float or uint8, with 1, 3 or 4 "
                "channels before or after the height and width. Give a .npy or .npz file"
            )
        is_last = shape[0] not in _MODES or (shape[2] == 3 and shape[0] != 3)
        channels, sides = (shape[2], shape[:2]) if is_last else (shape[0], shape[1:])
        height, width = preprocessing.size or sides
        batch = least_shape(type)[0]
        own = (height, width, channels) if is_last else (channels, height, width)
        if not (height and width and fits((batch, *own)[-type.rank :], type.shape, {})):
            raise InputError(f"input {name} is {type}, and cannot take an image of {height} by {width}")
        counts = {len(preprocessing.channels("mean")), len(preprocessing.channels("std"))}
        if is_real and counts == {0}:
            raise InputError(
                f"input {name} is {type}, and nothing says how its pixels are normalized: give --mean and --std. "
                "Most ImageNet networks take --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225, "
                "and --mean 0 --std 1 gives pixels from 0 to 1"
            )
        if not is_real and counts != {0}:
            raise InputError(f"input {name} is {type}, and takes pixels as they are: leave out --mean and --std")
        if is_real and not counts <= {1, channels}:
            raise InputError(f"input {name} has {channels} channels: give --mean and --std one number, or one for each")
        return cls(type, preprocessing, batch if type.rank == 4 else 1, channels, (width, height), is_last)

    def read(self, path: Path) -> np.ndarray:
        """One sample, without a batch axis. A file that cannot be decoded is an `InputError`."""
        pixels = np.asarray(self._fitted(_decoded(path, _MODES[self.channels]))).reshape(*self.size[::-1], -1)
        if self.type.real.is_float:
            mean, std = (np.array(self.preprocessing.channels(name), np.float32) for name in ("mean", "std"))
            pixels = (pixels / np.float32(_WHITE) - mean) / std
        if self.type.quant:
            pixels = self.type.quant.quantize(pixels)
        return np.array(pixels if self.has_channels_last else pixels.transpose(2, 0, 1), self.type.dtype, order="C")

    def _fitted(self, image: Image.Image) -> Image.Image:
        """Sizes and offsets are rounded as timm and torchvision round them, so that the pixels equal theirs."""
        how = self.preprocessing
        frame = [math.floor(side / how.crop) or 1 for side in self.size]
        if how.fit == "crop":
            ratio = min(side / wanted for side, wanted in zip(image.size, frame, strict=True))
            kept = [min(side, math.ceil(_LONGEST * it * ratio)) for side, it in zip(image.size, frame, strict=True)]
            image = _centre(image, kept, 0)
        resized = image.resize(_resized(image.size, frame, how.fit), Image.Resampling[how.interpolation.upper()])
        border = np.resize(how.channels("mean") or 0, self.channels)
        return _centre(resized, list(self.size), tuple(round(_WHITE * value) for value in border.tolist()))


def _decoded(path: Path, mode: str) -> Image.Image:
    """Upright, with 8 bits a channel."""
    try:
        with path.open("rb") as stream:
            image: Image.Image = Image.open(stream)
            if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
                raise ValueError("its pixels are floats or signed numbers, and nothing says which value is white")
            image.load()
            image = _upright(image)
        if image.mode.startswith("I"):  # `convert` would clip 16 bits, not scale them
            image = Image.fromarray(np.rint(np.asarray(image) * (_WHITE / _WHITE_16_BITS)).astype(np.uint8))
        image = image.convert("RGBA") if image.mode == "P" else image
        return image if image.mode == mode else image.convert(mode)  # which would copy
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not an image that Pillow reads") from error
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own kinds.
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the other tags anew, and fails on any that a camera gave the wrong type."""
    try:
        turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # the pixels are whole, though the tags are not
        return image
    return image if turn is None else image.transpose(turn)


def _resized(size: tuple[int, int], frame: list[int], fit: str) -> tuple[int, int]:
    if fit == "stretch":
        width, height = frame
    elif fit == "crop" and frame[0] == frame[1]:
        width, height = (int(frame[0] * side / min(size)) for side in size)
    else:
        ratio = (min if fit == "crop" else max)(size[0] / frame[0], size[1] / frame[1])
        width, height = (round(side / ratio) or 1 for side in size)
    return width, height


def _centre(image: Image.Image, size: list[int], border: int | tuple[int, ...]) -> Image.Image:
    """The middle of the image, with a border where that is too small."""
    if list(image.size) == size:
        return image
    left, top = (
        (wanted - side) // 2 if wanted > side else -round((side - wanted) / 2)
        for side, wanted in zip(image.size, size, strict=True)
    )
    canvas = Image.new(image.mode, (size[0], size[1]), border)
    canvas.paste(image, (left, top))
    return canvas

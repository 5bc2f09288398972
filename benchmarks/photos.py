"""Random crops of the photographs that scikit-image ships, prepared as ImageNet networks expect."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image
from skimage import data

CALIBRATION_PHOTOS = ("astronaut", "coffee", "rocket", "immunohistochemistry")
TEST_PHOTOS = ("chelsea", "stereo_motorcycle", "camera", "hubble_deep_field")

_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def _photo(name: str) -> Image.Image:
    pixels = getattr(data, name)()
    return Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")


def crops(names: Sequence[str], count: int, size: int = 224) -> list[tuple[np.ndarray]]:
    """`count` batches of one crop, from each photograph in turn."""
    random = np.random.default_rng(0)
    photos = [_photo(name) for name in names]
    batches = []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = int(min(photo.size) * random.uniform(0.4, 1))
        left, top = (int(random.integers(length - side + 1)) for length in photo.size)
        crop = photo.resize((size, size), box=(left, top, left + side, top + side))
        pixels = (np.asarray(crop) / 255 - _MEAN) / _DEVIATION
        batches.append((pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C"),))
    return batches

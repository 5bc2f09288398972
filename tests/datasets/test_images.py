import itertools
import struct
import tracemalloc

import numpy as np
import pytest
import timm.data
from PIL import Image

from lowtide import LowtideError, Preprocessing
from lowtide.datasets import CalibrationFiles, read_data_set
from lowtide.datasets.classes import number_folders
from lowtide.errors import InputError, LowtideWarning
from lowtide.ir import TensorType
from lowtide.ir.types import FLOAT32, UINT8

FRAME = {"x": TensorType((1, 12, 16, 3), UINT8)}
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def read(path, types=FRAME, preprocessing=None):
    (call,) = read_data_set([path], types, preprocessing)
    return call.arrays[0][0]


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_pixels_equal_timms(tmp_path, mode):
    random = np.random.default_rng(0)
    sizes, crops, filters = [(24, 24), (17, 30)], [0.875, 1.0, 0.95], ["bicubic", "bilinear"]
    for size, crop, interpolation in [*itertools.product(sizes, crops, filters)] * 3:
        image = Image.fromarray(noise(*random.integers(9, 90, 2)))
        image.save(tmp_path / "a.png")
        config = {"mean": MEAN, "std": STD, "crop_pct": crop, "crop_mode": mode, "interpolation": interpolation}
        ours = Preprocessing.of_model(type("Network", (), {"pretrained_cfg": config}))
        theirs = timm.data.create_transform((3, *size), **config)(image)
        np.testing.assert_array_equal(read(tmp_path / "a.png", {"x": TensorType((1, 3, *size), FLOAT32)}, ours), theirs)


def test_every_kind_of_file_gives_the_same_picture(tmp_path):
    pixels = np.kron(noise(3, 4), np.ones((4, 4, 1), np.uint8))
    image, grey = Image.fromarray(pixels), pixels[..., 0]
    in_colour = {"RGBA.PNG": image.convert("RGBA"), "cmyk.tif": image.convert("CMYK"), "palette.png": image.quantize()}
    in_grey = {
        "grey.Png": Image.fromarray(grey),
        "alpha.png": Image.fromarray(grey).convert("LA"),
        "16 bits.png": Image.fromarray(grey.astype(np.uint16) * 257),
    }
    for name, variant in (in_colour | in_grey).items():
        variant.save(tmp_path / name, **({"transparency": bytes([0, 128])} if variant.mode == "P" else {}))
        np.testing.assert_array_equal(read(tmp_path / name), pixels if name in in_colour else np.dstack([grey] * 3))
    for mode in ("RGB", "CMYK"):
        image.convert(mode).save(tmp_path / "a.JPG", quality=100, subsampling=0)
        np.testing.assert_allclose(read(tmp_path / "a.JPG").astype(int), pixels, atol=4)
    one_channel = read(tmp_path / "16 bits.png", {"x": TensorType((1, 1, 12, 16), UINT8)})
    np.testing.assert_array_equal(one_channel[0], grey)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
def test_a_photograph_is_turned_upright(tmp_path, name):
    exif, upright = Image.Exif(), noise(12, 16)
    mirrored = upright[:, ::-1]
    as_stored = {2: (mirrored, 0), 3: (upright, 2), 4: (mirrored, 2), 5: (mirrored, 1), 6: (upright, 1)}
    for exif[0x0112], (pixels, turns) in (as_stored | {7: (mirrored, 3), 8: (upright, 3)}).items():
        options = {"quality": 100, "subsampling": 0} if name == "a.jpg" else {}
        Image.fromarray(np.rot90(pixels, turns)).save(tmp_path / name, exif=exif, **options)
        np.testing.assert_allclose(read(tmp_path / name).astype(int), upright, atol=5 * bool(options))


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_malformed_tags_do_not_cost_the_photograph(tmp_path, name):
    upright, orientation = noise(12, 16), (0x0112, 3, 1, b"\6")
    for mistyped in [(0x011A, 2, 3, b"72"), (0x0128, 9, 1, b"\xff" * 4), (0x0213, 7, 4, b"0100")]:
        tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (orientation, mistyped))
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
        Image.fromarray(np.rot90(upright)).save(tmp_path / name, exif=exif, lossless=True)
        np.testing.assert_array_equal(read(tmp_path / name), upright)
    for exif in (b"Exif\0\0no tags at all", b"Exif\0\0II*\0"):
        Image.fromarray(upright).save(tmp_path / name, exif=exif, lossless=True)
        np.testing.assert_array_equal(read(tmp_path / name), upright)


def test_links_that_lead_round_in_a_circle_are_followed_once(tmp_path):
    for own, other in ("ab", "ba"):
        (tmp_path / own).mkdir()
        (tmp_path / own / "link").symlink_to(tmp_path / other)
        Image.fromarray(noise(4, 4)).save(tmp_path / own / "x.png")
    names = [call.samples[0].name for call in read_data_set([tmp_path / "a"], FRAME, None)]
    assert names == [f"{tmp_path}/a/x.png", f"{tmp_path}/a/link/x.png"]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_of_unknown_range_are_refused(tmp_path, dtype):
    Image.fromarray(np.ones((4, 4), dtype)).save(tmp_path / "a.tiff")
    with pytest.raises(InputError, match="which value is white"):
        read(tmp_path / "a.tiff")


def test_stray_and_damaged_files_are_passed_over(tmp_path):
    for folder in ("cat/more", ".thumbnails", "__MACOSX"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("b.png", "cat/more/a.JPEG", ".thumbnails/a.png", "__MACOSX/a.png", "._b.png"):
        Image.fromarray(noise(40, 40)).save(tmp_path / name)
    for name in ("notes.txt", "Thumbs.db", "empty.jpg", "phone.HEIC"):
        (tmp_path / name).touch()
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cat/more/a.JPEG").read_bytes()[:900])
    (tmp_path / "cat/up").symlink_to(tmp_path)
    with pytest.warns(LowtideWarning) as warned:
        samples = [sample for call in read_data_set([tmp_path], FRAME, None) for sample in call.samples]
    assert samples == [(f"{tmp_path}/b.png", None), (f"{tmp_path}/cat/more/a.JPEG", "cat")]
    assert all(name in str(it.message) for name, it in zip(["phone.HEIC", "cut.jpg", "empty.jpg"], warned, strict=True))
    with pytest.raises(InputError, match=r"cut\.jpg: .*truncated"):
        read(tmp_path / "cut.jpg")


def test_a_folder_is_streamed_and_calibration_draws_from_all_of_it(tmp_path):
    for number in range(60):
        Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / f"{number:02}.png")
    large = {"x": TensorType((1, 3, 128, 128), FLOAT32)}
    tracemalloc.start()
    count = sum(1 for _ in read_data_set([tmp_path], large, Preprocessing(0, 1)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 60 and peak < 40 * large["x"].nbytes
    drawn = [int(x[0, 0, 0, 0]) for (x,) in CalibrationFiles(tmp_path, 10).batches(FRAME, None)]
    assert len(set(drawn)) == 10 and max(drawn) > 40 and drawn != sorted(drawn)


@pytest.mark.parametrize(
    ("shape", "dtype", "preprocessing", "message"),
    [
        ((1, 3, 8, 8), FLOAT32, None, "give --mean and --std"),
        ((1, 8, 8, 3), UINT8, Preprocessing(0, 1), "takes pixels as they are"),
        ((1, 1, 8, 8), FLOAT32, Preprocessing(MEAN, STD), "one number, or one for each"),
        ((1, 40), FLOAT32, Preprocessing(0, 1), "images cannot serve"),
        ((1, 3, 8, 8), FLOAT32, Preprocessing(0, 1, size=(9, 8)), "cannot take an image of 9 by 8"),
    ],
)
def test_an_input_that_images_do_not_suit(tmp_path, shape, dtype, preprocessing, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.png", {"x": TensorType(shape, dtype)}, preprocessing)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"mean": 0.5}, "together"), ({"mean": 127.5, "std": 127.5}, "by 255"), ({"mean": 0, "std": 0}, "by zero")],
)
def test_preprocessing_that_cannot_be_meant(fields, message):
    with pytest.raises(LowtideError, match=message):
        Preprocessing(**fields)


@pytest.mark.parametrize(
    ("folders", "count", "names", "numbers"),
    [
        (["dog", "Zebra", "cat"], 3, None, [2, 0, 1]),
        (["10", "2"], 20, None, [10, 2]),
        (["n01443537", "Great_White_Shark", "n01440764_tench"], 1000, None, [1, 2, 0]),
        (["hot_dog", "cat"], 3, ["cat", "dog", "Hot dog"], [2, 0]),
        (["cat", "dog"], 3, None, []),
    ],
)
def test_folders_are_given_their_classes(folders, count, names, numbers):
    assert number_folders(folders, count, names).numbers == dict(zip(folders, numbers, strict=False))

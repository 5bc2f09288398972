"""The arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from operator import truediv
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from lowtide.errors import CALIBRATION_IMAGES, MIN_SNR, LowtideError

if TYPE_CHECKING:
    from lowtide.datasets import CalibrationFiles
    from lowtide.quantize import Quantization
    from lowtide.runtime.preprocessing import Preprocessing

TIMM_PREFIX = "timm:"

_COUNTS = {2: "two", 4: "four"}


def source_path(text: str) -> Path:
    return Path("/dev/stdin" if text == "-" else text)


source_path.__name__ = "path"  # which the help shows


ModelName = Annotated[str, typer.Argument(help="A .pt2 file, or timm:NAME for a pretrained network.")]
ProgramFile = Annotated[Path, typer.Argument(help="A .pte file, or - for standard input.", parser=source_path)]
InputFiles = Annotated[
    list[Path] | None,
    typer.Argument(
        help="Images or folders of them; a .npy file for each input; or one .npz with the inputs by name.",
        parser=source_path,
    ),
]
ClassNames = Annotated[
    Path | None, typer.Option("--labels", metavar="FILE", help="A classifier's classes in order, one on each line.")
]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: every core.")]
MethodName = Annotated[str | None, typer.Option("--method", help="Which of the program's methods.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def is_model(argument: str) -> bool:
    """Whether it names a model to compile, and not a program."""
    return argument.startswith(TIMM_PREFIX) or argument.lower().endswith(".pt2")


def short_name(model: str) -> str:
    """For the files that are made from a model or a program. The dot in one of timm's names starts no suffix."""
    path = Path(model.removeprefix(TIMM_PREFIX))
    return path.stem if path.suffix.lower() in (".pt2", ".pte") else path.name


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


@dataclass(frozen=True)
class CompileOptions:
    target: Annotated[str, typer.Option("--target", "-t", help="See `lowtide targets`.")] = "cpu"
    precision: Annotated[
        str | None,
        typer.Option("--precision", "-p", help="float, bfloat16, w8, w4, int8 or a16w8. Default: the target's first."),
    ] = None
    calibration: Annotated[
        Path | None,
        typer.Option(help="Typical inputs to quantize with: a folder of images, .npz or .npy.", parser=source_path),
    ] = None
    calibration_images: Annotated[
        int, typer.Option(min=1, help="How many of a folder's images to calibrate on, chosen at random.")
    ] = CALIBRATION_IMAGES
    no_rewrites: Annotated[bool, _flag("--no-rewrites", "Delegate only what the target runs as it stands.")] = False
    per_tensor: Annotated[bool, _flag("--per-tensor", "One weight scale a layer, not one a channel.")] = False
    symmetric: Annotated[bool, _flag("--symmetric", "Activations have zero point 0.")] = False
    rounding: Annotated[Literal["compensated", "nearest"], typer.Option(help="For weights.")] = "compensated"
    integer_io: Annotated[bool, _flag("--integer-io", "Take and return the quantized integers.")] = False
    channels_last_io: Annotated[bool, _flag("--channels-last-io", "Quantized images go in and out as NHWC.")] = False
    keep_float: Annotated[
        list[str] | None, typer.Option(metavar="MODULE", help="Leave this layer unquantized; repeatable.")
    ] = None
    min_snr: Annotated[float, typer.Option(help="Quantized: the least signal to noise, in decibels.")] = MIN_SNR
    enough_snr: Annotated[float | None, typer.Option(help="Quantized: give up the decibels above these for speed.")] = (
        None
    )
    no_repair: Annotated[bool, _flag("--no-repair", "Neither equalize channels nor widen tensors.")] = False
    input_shape: Annotated[str | None, typer.Option(metavar="N,C,H,W", help="For timm:NAME.")] = None
    integer_only: Annotated[
        bool, _flag("--integer-only", "cpu: quantize all that can be, for a core without floats.")
    ] = False
    device: Annotated[str | None, typer.Option(help="OpenVINO: the device to compile for.")] = None
    system_config: Annotated[str | None, typer.Option(help="Ethos-U: Vela's system configuration.")] = None
    memory_mode: Annotated[str | None, typer.Option(help="Ethos-U: Vela's memory mode.")] = None
    vela_config: Annotated[Path | None, typer.Option(help="Ethos-U: an .ini file that defines those two.")] = None
    optimise: Annotated[str | None, typer.Option(help="Ethos-U: Performance or Size.")] = None
    arena_cache_size: Annotated[int | None, typer.Option(help="Ethos-U: bytes of SRAM that Vela may use.")] = None
    linux: Annotated[bool, _flag("--linux", "Ethos-U85: for the Linux driver.")] = False
    intermediates: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Arm: keep the .tosa, Vela and .vgf files here.")
    ] = None

    @property
    def calibration_files(self) -> "CalibrationFiles | None":
        from lowtide.datasets import CalibrationFiles

        return CalibrationFiles(self.calibration, self.calibration_images) if self.calibration else None

    @property
    def quantization(self) -> "Quantization | None":
        from lowtide.quantize import Quantization

        chosen = Quantization(
            per_channel=not self.per_tensor,
            symmetric=self.symmetric,
            rounding=self.rounding,
            integer_io=self.integer_io,
            channels_last_io=self.channels_last_io,
            keep_float=self.keep_float or (),
            min_snr=self.min_snr if self.calibration else MIN_SNR,  # without, it is only what `verify` requires
            repair=not self.no_repair,
            enough_snr=self.enough_snr,
        )
        return None if chosen == Quantization() else chosen

    @property
    def target_options(self) -> dict[str, Any]:
        names = ("device", "system_config", "memory_mode", "optimise", "arena_cache_size", "intermediates")
        given = {name: getattr(self, name) for name in names} | {
            "config": self.vela_config,
            "integer_only": self.integer_only or None,
            "linux": self.linux or None,
        }
        return {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True)
class ImageOptions:
    mean: Annotated[str | None, typer.Option(metavar="R,G,B", help="Images: subtracted from pixels of 0 to 1.")] = None
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="Images: what they are then divided by.")] = None
    fit: Annotated[
        Literal["crop", "stretch", "pad"] | None, typer.Option(help="Images of other proportions. Default: crop.")
    ] = None
    crop: Annotated[float | None, typer.Option(help="Images: the share of each side to keep. Default: 1.")] = None
    interpolation: Annotated[
        Literal["nearest", "bilinear", "bicubic", "lanczos"] | None, typer.Option(help="Images. Default: bilinear.")
    ] = None
    image_size: Annotated[str | None, typer.Option(metavar="H,W", help="Images: for a dynamic input.")] = None

    def over(self, known: "Preprocessing | None") -> "Preprocessing | None":
        """What the model or the file brings, with these options in the place of its own."""
        from lowtide.runtime.preprocessing import Preprocessing

        given = {
            "mean": self.mean and _numbers("--mean", self.mean),
            "std": self.std and _numbers("--std", self.std),
            "fit": self.fit,
            "crop": self.crop,
            "interpolation": self.interpolation,
            "size": self.image_size and sizes("--image-size", self.image_size, "224,224"),
        }
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        return replace(known or Preprocessing(), **changes) if changes else known


def _numbers(option: str, text: str) -> list[float]:
    try:
        return [functools.reduce(truediv, map(float, part.split("/"))) for part in _listed(text)]
    except (ValueError, ZeroDivisionError):
        raise LowtideError(
            f"{option} takes numbers with commas between them, as in 0.5,0.5,0.5, not {text!r}"
        ) from None


def sizes(option: str, text: str, example: str) -> list[int]:
    parts, count = _listed(text.replace("x", ",")), len(_listed(example))
    if len(parts) != count or not all(part.isdecimal() and int(part) for part in parts):
        raise LowtideError(f"{option} takes {_COUNTS[count]} sizes, such as {example}, not {text!r}")
    return list(map(int, parts))


def _listed(text: str) -> list[str]:
    return text.strip("[]() ").replace(",", " ").split()


def spreading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is a dataclass into its fields, for Typer to see."""
    parameters = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {name: it.annotation for name, it in parameters.items() if is_dataclass(it.annotation)}

    @functools.wraps(command)
    def spread(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        command(**arguments)

    own = [it for name, it in parameters.items() if name not in groups]
    spread_out = [it for group in groups.values() for it in inspect.signature(group).parameters.values()]
    listed = [it.replace(kind=it.KEYWORD_ONLY) for it in (*own, *spread_out)]
    spread.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in listed}
    return spread

"""The arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from lowtide.errors import MIN_SNR, LowtideError

if TYPE_CHECKING:
    from lowtide.quantize import Quantization

ModelName = Annotated[str, typer.Argument(help="A .pt2 file, or timm:NAME for a pretrained network.")]
InputFiles = Annotated[
    list[Path] | None, typer.Argument(help="A .npy file for each input, in order, or one .npz with the inputs by name.")
]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: every core.")]
MethodName = Annotated[str | None, typer.Option("--method", help="Which of the program's methods.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


@dataclass(frozen=True)
class CompileOptions:
    target: Annotated[str, typer.Option("--target", "-t", help="See `lowtide targets`.")] = "cpu"
    precision: Annotated[
        str | None,
        typer.Option("--precision", "-p", help="float, bfloat16, w8, w4, int8 or a16w8. Default: the target's first."),
    ] = None
    calibration: Annotated[Path | None, typer.Option(help="Typical inputs to quantize with, as .npz or .npy.")] = None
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


def with_compile_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spread the command's `options` parameter into the fields of `CompileOptions`, for Typer to see."""

    @functools.wraps(command)
    def spread(**arguments: Any) -> None:
        options = CompileOptions(**{field.name: arguments.pop(field.name) for field in fields(CompileOptions)})
        command(options=options, **arguments)

    own = (p for p in inspect.signature(command).parameters.values() if p.name != "options")
    parameters = [
        p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *inspect.signature(CompileOptions).parameters.values())
    ]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread


def check_destination(path: Path | None, *sources: Path | str | None) -> None:
    """Say at once if a result could not be saved, or would replace what it is made from."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise LowtideError(f"cannot write {path}: {problem}")
    if path.is_file() and any(source and Path(source).is_file() and path.samefile(source) for source in sources):
        raise LowtideError(f"cannot write {path}: it is an input of this command")

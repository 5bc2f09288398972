"""`lowtide.compile`, and its stages, each of which can be called alone."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lowtide.collector import collector_paused
from lowtide.datasets import CalibrationFiles
from lowtide.errors import LowtideError, UnsupportedError, naming_method
from lowtide.forking import delaying_fork
from lowtide.formats import pte
from lowtide.ir import Graph, TensorType, ops
from lowtide.ir.limits import check_limits
from lowtide.ir.sections import Function, has_sections, in_sections
from lowtide.ir.signature import DEFAULT_METHOD, STATE_PREFIX, Signature
from lowtide.passes.control import simplify_throughout, without_scans
from lowtide.program import Program
from lowtide.quantize import Accuracy, Quantization, Scheme, is_quantized, quantize
from lowtide.quantize.heads import head_of, with_head
from lowtide.quantize.heap import release_freed_memory
from lowtide.quantize.packing import BITS, Packer, packed_precision
from lowtide.quantize.streams import StreamCalibration, with_own_types
from lowtide.runtime.preprocessing import Preprocessing
from lowtide.targets import FLOAT_PRECISIONS, TARGETS, choose_precision, get_target, listing
from lowtide.targets.base import Target
from lowtide.targets.emission import Placed, emit_methods
from lowtide.targets.placement import Placement, place

if TYPE_CHECKING:
    from lowtide.frontend import Imported


@delaying_fork()
def compile(
    model: Any,
    example_inputs: Any = None,
    target: str = "cpu",
    precision: str | None = None,
    calibration: Iterable[Any] | os.PathLike[str] | CalibrationFiles | None = None,
    dynamic_shapes: Any = None,
    rewrites: bool = True,
    *,
    example_kwargs: dict[str, Any] | None = None,
    quantization: Quantization | None = None,
    preprocessing: Preprocessing | Mapping[str, Preprocessing | None] | None = None,
    **options: Any,
) -> Program:
    """Compile an `nn.Module`, an `ExportedProgram` or the path of a `.pt2` file.

    `example_inputs` is a tuple of tensors, needed only for a module. `precision` is "float", "bfloat16", "w8", "w4",
    "int8" or "a16w8". The last two need `calibration`, an iterable of input tuples; "w8" and "w4" pack the weights, and
    use it if it is given. These four follow `quantization`, and raise `AccuracyError` if the result would be unusable.
    With `rewrites=False`, only what the target runs as it stands is delegated. `options` are the target's own.

    `calibration` may also be the path of a folder of images, or of a `.npy` or `.npz` file. `preprocessing` says how
    an image becomes the input, and is kept in the file. One of timm's networks brings its own.

    A dictionary of models gives a program with those methods. `example_inputs`, `calibration`, `dynamic_shapes`,
    `example_kwargs` and `preprocessing` are then dictionaries by method too.
    """
    provisional = get_target(target, precision, **options)  # a mistake here should not wait for the export
    sources = _by_method(_Source(model, example_inputs, dynamic_shapes, example_kwargs, calibration, preprocessing))
    exported = {}
    for name, source in sources.items():
        with naming_method(name, sources):
            exported[name] = export(source.model, source.example_inputs, source.dynamic_shapes, source.example_kwargs)
    methods = import_models(exported, provisional)
    del exported
    stored = min(filter(None, (stored_precision(it.graph) for it in methods.values())), default=None)  # w4 before w8
    precision = settle_precision(target, precision, stored)
    chosen = get_target(target, precision, **options)
    shared, placed = Shared(), {}
    # The first method that has a weight decides how it is rounded.
    for name, source in sorted(sources.items(), key=lambda item: item[1].calibration is None):
        with naming_method(name, sources):
            graph, signature = methods.pop(name)
            check_shapes(graph, chosen)
            own = "w8" if stored == precision == "w4" and stored_precision(graph) == "w8" else precision
            batches = source.batches(input_types(graph, signature))
            graph, accuracy = quantize_method(graph, signature, chosen, own, batches, quantization, shared)
            if accuracy:
                accuracy.require_usable()
            with collector_paused():
                placed[name] = Placed(place(graph, chosen, rewrites), signature, accuracy, source.images)
    with collector_paused():
        emitted = emit_methods({name: placed[name] for name in sources}, precision)
        del graph, accuracy, placed, shared  # so that their weights are not held beside the payloads and the file
        release_freed_memory()
        return serialize(emitted)


class _Source(NamedTuple):
    """The arguments of `compile` that belong to one method."""

    model: Any
    example_inputs: Any
    dynamic_shapes: Any
    example_kwargs: Any
    calibration: Any
    preprocessing: Any

    @property
    def images(self) -> Preprocessing | None:
        if not isinstance(self.preprocessing, Preprocessing | None):
            raise LowtideError(f"preprocessing must be a lowtide.Preprocessing, not {self.preprocessing!r:.100}")
        return self.preprocessing or Preprocessing.of_model(self.model)

    def batches(self, types: dict[str, TensorType]) -> Any:
        given = self.calibration
        files = CalibrationFiles(Path(given)) if isinstance(given, str | os.PathLike) else given
        return files.batches(types, self.images) if isinstance(files, CalibrationFiles) else given


def _by_method(given: _Source) -> dict[str, _Source]:
    models = given.model
    if not isinstance(models, Mapping) or any(hasattr(item, "dtype") for item in models.values()):  # a state_dict
        return {DEFAULT_METHOD: given}
    if not models or not all(isinstance(name, str) and name.isidentifier() for name in models):
        raise LowtideError(f"give at least one method, and name each as in Python, not {list(models)!r:.200}")
    for argument, value in given._asdict().items():
        if value is not None and not (isinstance(value, Mapping) and value.keys() <= models.keys()):
            raise LowtideError(f"{argument} must be a dictionary by method, with keys among {list(models)}")
    return {name: _Source(*(None if value is None else value.get(name) for value in given)) for name in models}


def require_torch() -> None:
    if not importlib.util.find_spec("torch"):
        raise LowtideError("compiling needs PyTorch: pip install 'lowtide[torch]'")


def export(model: Any, example_inputs: Any = None, dynamic_shapes: Any = None, example_kwargs: Any = None) -> Any:
    """The model as an `ExportedProgram`."""
    require_torch()
    from lowtide.frontend import capture

    return capture(model, example_inputs, dynamic_shapes, example_kwargs)


@collector_paused()
def import_models(exported: Mapping[str, Any], target: Target | None) -> dict[str, Imported]:
    from lowtide.frontend import import_methods

    methods = import_methods(exported, target.kept if target else {}, takes_empty=bool(target and target.takes_empty))
    for name, method in methods.items():
        with naming_method(name, methods):
            methods[name] = method._replace(graph=simplify_throughout(method.graph))
            check_limits(methods[name].graph)
    return methods


def import_model(exported: Any, target: Target | None = None) -> tuple[Graph, Signature]:
    return import_models({DEFAULT_METHOD: exported}, target)[DEFAULT_METHOD]


def input_types(graph: Graph, signature: Signature) -> dict[str, TensorType]:
    """Of the inputs that a caller gives, which leaves out the state."""
    given = graph.inputs[: len(signature.input_names)]
    return {node.op.label: node.type for node in given if isinstance(node.op, ops.Input)}


def stored_precision(graph: Graph) -> str | None:
    """The precision of a model that came quantized."""
    if packed := packed_precision(graph):
        return packed
    if not is_quantized(graph):
        return None
    return "a16w8" if any(node.quant and node.dtype.itemsize == 2 for node in graph.operations) else "int8"


def settle_precision(target: str, precision: str | None, stored: str | None) -> str:
    """By default it is that of a model that came quantized, and otherwise the target's first."""
    if stored and stored not in listing(target).precisions:
        able = [name for name, entry in TARGETS.items() if stored in entry.precisions]
        raise UnsupportedError(
            f"target {target} does not run a model that is quantized to {stored} already: "
            f"compile for {' or '.join(able[:2])}, or start from the float model"
        )
    return choose_precision(target, precision or stored)


def check_shapes(graph: Graph, target: Target) -> None:
    dynamic = [node.op for node in graph.inputs if not node.type.is_static and isinstance(node.op, ops.Input)]
    if dynamic and not target.dynamic:
        raise UnsupportedError(
            f"target {target.name} needs static shapes, and input {dynamic[0].label} has the dynamic shape "
            f"{dynamic[0].type}: export without dynamic_shapes, once for each size, or compile for cpu or xnnpack"
        )


def quantize_model(
    graph: Graph,
    target: Target,
    precision: str,
    calibration: Any = None,
    quantization: Quantization | None = None,
    output_names: Sequence[str] = (),
    packer: Packer | None = None,
) -> tuple[Graph, Accuracy | None]:
    """The graph in `precision`, and what was measured on the way. A model that came quantized keeps its own scales."""
    if not isinstance(quantization, Quantization | None):
        raise LowtideError(f"quantization must be a lowtide.Quantization, not a {type(quantization).__name__}")
    stored = stored_precision(graph)
    if stored not in (None, precision):
        raise LowtideError(f"the model is quantized to {stored} already, so it cannot be compiled in {precision}")
    if not stored and precision not in FLOAT_PRECISIONS:
        from lowtide.frontend.simulation import Simulation

        scheme = Scheme(precision, quantization or Quantization(), target.constraints)
        run = (packer or Packer()).pack if precision in BITS else quantize
        keeps_scans = precision in BITS and calibration is None  # calibrating cannot look inside one
        return run(graph if keeps_scans else without_scans(graph), calibration, Simulation, scheme, output_names)
    if calibration is not None or quantization is not None:
        reason = "the model is quantized already" if stored else f"the precision is {precision} (did you mean 'int8'?)"
        raise LowtideError(f"calibration and quantization options would have no effect: {reason}")
    return graph, None


@dataclass(frozen=True)
class Shared:
    """What quantizing one method leaves for the next."""

    packer: Packer = field(default_factory=Packer)
    state: dict[str, np.ndarray] = field(default_factory=dict)  # after the calibration data so far


def quantize_method(
    graph: Graph,
    signature: Signature,
    target: Target,
    precision: str,
    calibration: Any = None,
    quantization: Quantization | None = None,
    shared: Shared | None = None,
) -> tuple[Graph, Accuracy | None]:
    """`quantize_model` for a graph that may have state, or sizes that depend on values."""
    shared, options = shared or Shared(), quantization or Quantization()
    run = partial(quantize_model, target=target, precision=precision, quantization=quantization, packer=shared.packer)
    names = [*signature.output_names, *(STATE_PREFIX + tensor.name for tensor in signature.written)]
    if calibration is None or not (signature.state or has_sections(graph)):
        return run(graph, calibration=calibration, output_names=names)
    graph = without_scans(graph)
    stream = StreamCalibration(graph, signature, shared.state, _simulated)
    batches = stream.batches(calibration) if signature.state else calibration
    if not has_sections(graph):
        quantized, accuracy = run(graph, calibration=batches, output_names=names)
        plain_state = with_own_types(quantized, graph, options, len(signature.input_names), len(signature.output_names))
        return plain_state, accuracy and stream.judged(quantized, accuracy, options)
    if not (head := head_of(graph)).outputs or options.integer_io or options.channels_last_io:
        raise UnsupportedError(
            "where sizes depend on values, only the layers before them are quantized: the model needs such a layer, "
            "and cannot have integer_io or channels_last_io"
        )
    quantized, accuracy = run(head, calibration=batches, output_names=[str(node.origin) for node in head.outputs])
    graph = with_head(graph, head, with_own_types(quantized, head, options, 0, 0))
    return graph, accuracy and replace(accuracy, snr=[min(accuracy.snr)] * len(signature.output_names))


def _simulated(graph: Graph) -> Function:
    from lowtide.frontend.simulation import Simulation

    if has_sections(graph):
        return in_sections(graph, lambda section, _: _simulated(section))
    simulation = Simulation(graph)
    return lambda *arrays: simulation.run(arrays)


def emit(
    placement: Placement, signature: Signature, precision: str, accuracy: Accuracy | None = None
) -> list[pte.StoredProgram]:
    return emit_methods({DEFAULT_METHOD: Placed(placement, signature, accuracy)}, precision)


def serialize(methods: Sequence[pte.StoredProgram]) -> Program:
    return Program(pte.write_program(*methods))

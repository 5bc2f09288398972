"""Runs a VGF with Arm's scenario runner, on any Vulkan device through Arm's emulation layers."""

from __future__ import annotations

import json
import math
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lowtide.errors import FormatError, VendorError
from lowtide.formats.vgf import read_bindings
from lowtide.runtime.arm.programs import package_folder, run_program
from lowtide.runtime.delegate import Delegate, Runner

_SCENARIO = "run.json"


def open_delegate(delegate: Delegate) -> Runner:
    return partial(_run, delegate, _environment())


def _environment() -> dict[str, str]:
    deploy = package_folder("emulation_layer") / "deploy"
    # The graph layer must load before the tensor layer, and a folder's files load in any order.
    layers = (deploy / "share/vulkan/explicit_layer.d" / f"VkLayer_{name}.json" for name in ("Graph", "Tensor"))
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(deploy / "lib"), os.environ.get("LD_LIBRARY_PATH")])),
        "VK_LAYER_PATH": os.pathsep.join(map(str, layers)),
        "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
    }


def _run(delegate: Delegate, environment: dict[str, str], *arrays: np.ndarray) -> list[np.ndarray]:
    input_bindings, output_bindings = read_bindings(memoryview(delegate.data))
    _require(len(output_bindings) == len(delegate.outputs) and all(at < len(arrays) for at in input_bindings))
    arrays = tuple(x.view(np.int8) if x.dtype == np.uint8 else x for x in arrays)  # TOSA has no uint8
    values = {binding: arrays[binding] for binding in input_bindings}
    outputs = list(zip(output_bindings, delegate.outputs, strict=True))
    if wanted := {binding: math.prod(type.sizes) for binding, type in outputs if binding not in values}:
        with tempfile.TemporaryDirectory(prefix="lowtide-") as folder:
            Path(folder, "model.vgf").write_bytes(delegate.data)
            _write_scenario(folder, values, wanted)
            _run_scenario(folder, environment)
            values |= {binding: np.load(Path(folder, f"{binding}.npy")) for binding in wanted}
    _require(all(values[binding].nbytes == type.nbytes for binding, type in outputs))
    return [values[binding].ravel().view(type.dtype).reshape(type.sizes).copy() for binding, type in outputs]


def _write_scenario(folder: str, inputs: dict[int, np.ndarray], output_sizes: dict[int, int]) -> None:
    """Save the inputs, and a scenario that names each tensor's file after its binding."""
    run_program("vgf_lib", "vgf_dump", "-i", "model.vgf", "--scenario-template", "-o", _SCENARIO, folder=folder)
    scenario = json.loads(Path(folder, _SCENARIO).read_text())
    tensors = {entry["tensor"]["uid"]: entry["tensor"] for entry in scenario["resources"] if "tensor" in entry}
    dispatch = scenario["commands"][0]["dispatch_graph"]
    slots: dict[int, Any] = {}
    for slot in dispatch["bindings"]:  # an output that repeats a binding would hide the tensor before it
        slots.setdefault(slot["id"], slot)
    dispatch["bindings"] = list(slots.values())
    _require(slots.keys() == inputs.keys() | output_sizes.keys())
    for tensor in tensors.values():
        tensor.pop("dst", None)
    for binding, slot in slots.items():
        tensor, is_input = tensors[slot["resource_ref"]], binding in inputs
        _require(math.prod(tensor["dims"]) == (inputs[binding].size if is_input else output_sizes[binding]))
        tensor["src" if is_input else "dst"] = f"{binding}.npy"
        if is_input:
            np.save(Path(folder, tensor["src"]), inputs[binding].reshape(tensor["dims"]))
    Path(folder, _SCENARIO).write_text(json.dumps(scenario))


def _run_scenario(folder: str, environment: dict[str, str]) -> None:
    arguments = ("--scenario", _SCENARIO, "--output", ".")
    try:
        run_program("scenario_runner", "scenario-runner", *arguments, folder=folder, environment=environment)
    except VendorError as error:
        raise VendorError(
            f"{error}\nIt needs a Vulkan driver, such as Debian's mesa-vulkan-drivers and libvulkan1"
        ) from None


def _require(condition: bool) -> None:
    if not condition:
        raise FormatError("the file is damaged: its VGF's tensors do not match the delegate's arguments")

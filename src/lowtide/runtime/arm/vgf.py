"""Runs a VGF with Arm's scenario runner, on any Vulkan device through Arm's emulation layers."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from lowtide.errors import FormatError, VendorError
from lowtide.runtime.arm.programs import package_folder, run_program
from lowtide.runtime.delegate import Delegate, Runner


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
    with tempfile.TemporaryDirectory(prefix="lowtide-") as folder:
        Path(folder, "model.vgf").write_bytes(delegate.data)
        run_program("vgf_lib", "vgf_dump", "-i", "model.vgf", "--scenario-template", "-o", "run.json", folder=folder)
        results = _fill_in(Path(folder, "run.json"), delegate, arrays)
        try:
            run_program(
                "scenario_runner",
                "scenario-runner",
                "--scenario",
                "run.json",
                "--output",
                ".",
                folder=folder,
                environment=environment,
            )
        except VendorError as error:
            raise VendorError(
                f"{error}\nIt needs a Vulkan driver, such as Debian's mesa-vulkan-drivers and libvulkan1"
            ) from None
        return [
            np.load(path).view(type.dtype).reshape(type.sizes)
            for path, type in zip(results, delegate.outputs, strict=True)
        ]


def _fill_in(template: Path, delegate: Delegate, arrays: Sequence[np.ndarray]) -> list[Path]:
    """Save the inputs and name each tensor's file in the scenario. Gives the outputs' files."""
    scenario = json.loads(template.read_text())
    tensors = {entry["tensor"]["uid"]: entry["tensor"] for entry in scenario["resources"] if "tensor" in entry}
    results = []
    for side, key, types in (("input", "src", delegate.inputs), ("output", "dst", delegate.outputs)):
        for index, type in enumerate(types):
            tensor = tensors.get(f"{side}_{index}_ref")
            if not tensor or math.prod(tensor["dims"]) != type.size:
                raise FormatError("the file is damaged: its VGF's tensors do not match the delegate's arguments")
            tensor[key] = f"{side}{index}.npy"
            if side == "input":
                np.save(template.with_name(tensor[key]), arrays[index].reshape(tensor["dims"]))
            else:
                results.append(template.with_name(tensor[key]))
    template.write_text(json.dumps(scenario))
    return results

"""Exported code inside the stock runtime, linked against the `executorch` wheel and called through `Module`."""

import io
import subprocess

import numpy as np
import pytest
import torch
from support.oracle import assert_results_match
from support.phone import compile_with_runtime, decoded, encoded
from support.shared_memory import Memory, Read, Write
from torch import nn
from torch.export import Dim

import lowtide

# Each argument is FILE:METHOD, and a file is loaded once. A call that fails answers with its error alone.
MAIN = r"""
#include <map>
#include "tensor_pipe.h"

int main(int count, char **arguments) {
  std::map<std::string, Module> modules;
  for (int index = 1; index < count; index++) {
    const std::string call = arguments[index], file = call.substr(0, call.find(':'));
    const std::string method = call.substr(file.size() + 1);
    auto mode = Module::LoadMode::File;
    Module &module = modules.try_emplace(file, file, mode, nullptr, nullptr, nullptr, true).first->second;
    const Error error = module.load_method(method);
    write_number(int(error));
    if (error == Error::Ok) run(module, method);
  }
}
"""


@pytest.fixture(scope="module")
def application(tmp_path_factory):
    folder = tmp_path_factory.mktemp("application")
    torch.manual_seed(0)
    images = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 3)).eval()
    sizes = {0: Dim("n", min=1, max=2), 2: Dim("h", min=8, max=80)}
    program = lowtide.compile(images, (torch.randn(2, 3, 32, 40),), dynamic_shapes=(sizes,))
    lowtide.export_c(program, "images", folder, threads=3, executorch=True)
    memory, call = Memory(), (torch.randn(1, 4), torch.tensor([2]))
    methods = {"write": torch.export.export(Write(memory), call), "read": torch.export.export(Read(memory), ())}
    lowtide.export_c(lowtide.compile(methods), "memory", folder, executorch=True)
    lowtide.export_c(lowtide.compile(nn.ReLU(), (torch.randn(3),)), "images", folder / "other", executorch=True)
    (folder / "main.cpp").write_text(MAIN)
    parts = [folder / f"{name}{ending}" for name in ("images", "memory") for ending in ("_backend.cpp", ".o")]
    compile_with_runtime([folder / "main.cpp", *parts], folder / "app")
    return folder, images, memory


def answers(folder, calls):
    data = b"".join(encoded(x) for _, inputs in calls for x in inputs)
    command = ["./app", *(call for call, _ in calls)]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        stream = io.BytesIO(process.communicate(data)[0])
    assert process.returncode == 0
    for _ in calls:
        yield int(np.frombuffer(stream.read(8), np.int64)[0]) or decoded(stream, np.float32)


def test_two_models_in_one_application(application):
    folder, images, memory = application
    writes = [(torch.randn(1, 4), torch.tensor([at])) for at in (4, 1)]
    calls = [("images.pte:forward", (torch.randn(shape),)) for shape in ((1, 3, 8, 40), (2, 3, 80, 40), (1, 3, 33, 40))]
    calls += [call for write in writes for call in (("memory.pte:write", write), ("memory.pte:read", ()))]
    modules = {"forward": images, "write": Write(memory), "read": Read(memory)}
    for (call, inputs), result in zip(calls, answers(folder, calls), strict=True):
        with torch.no_grad():
            assert_results_match([result], [modules[call.partition(":")[2]](*inputs).numpy()], 1e-4)


def test_the_weights_are_only_in_the_object(application):
    folder, images, _ = application
    weight_bytes = sum(4 * weight.numel() for weight in images.parameters())
    assert (folder / "images.pte").stat().st_size < weight_bytes / 20


def test_each_method_has_its_own_workspace_size(application):
    main = "long memory_write_workspace_bytes(void), memory_read_workspace_bytes(void);\n#include <stdio.h>\n"
    main += 'int main(void) { printf("%ld %ld", memory_write_workspace_bytes(), memory_read_workspace_bytes()); }'
    folder = application[0]
    subprocess.run(["gcc", "memory.o", "-x", "c", "-", "-o", "sizes"], cwd=folder, input=main, text=True, check=True)
    least, most = sorted(map(int, subprocess.check_output([folder / "sizes"]).split()))
    assert least < most
    assert f"#define MEMORY_WORKSPACE_BYTES {most}\n" in (folder / "memory.h").read_text()


def test_a_file_of_another_export_is_refused(application):
    delegate_invalid_compatibility = 0x30
    assert list(answers(application[0], [("other/images.pte:forward", ())])) == [delegate_invalid_compatibility]


def test_the_source_file_is_not_overwritten(tmp_path):
    lowtide.compile(nn.ReLU(), (torch.randn(3),)).save(tmp_path / "net.pte")
    with pytest.raises(lowtide.LowtideError, match="would overwrite"):
        lowtide.export_c(tmp_path / "net.pte", "net", tmp_path, executorch=True)

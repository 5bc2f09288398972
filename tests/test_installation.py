"""The wheel, installed outside the checkout with nothing but the dependencies that it declares."""

import importlib.metadata
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from support.random_graphs import random_graph
from support.stock import compile_graph

from lowtide.ir.evaluate import evaluate
from lowtide.targets import TARGETS

ROOT = Path(__file__).parents[1]


def _run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def _link_dependencies(distribution, site):
    """From this environment, so that the test needs no network."""
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            dependency = importlib.metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(dependency.locate_file(name))
            _link_dependencies(dependency, site)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, ROOT], check=True)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def base_install(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel], check=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (installed,) = importlib.metadata.distributions(path=[str(site)])
    _link_dependencies(installed, site)
    return folder / "bin"


def test_the_wheel_holds_the_package_its_licence_and_the_extras_that_errors_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (information,) = {name.partition("/")[0] for name in names} - {"lowtide"}
        metadata = archive.read(f"{information}/METADATA").decode()
    sources = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {name for name in names if name.startswith("lowtide/")} == {
        path.relative_to(ROOT / "src").as_posix() for path in sources
    }
    assert {"lowtide/py.typed", f"{information}/licenses/LICENSE"} <= names
    for extra in {"torch", "timm", *(entry.extra for entry in TARGETS.values() if entry.extra)}:
        assert f"Provides-Extra: {extra}\n" in metadata


def test_the_base_install_runs_a_saved_file_and_names_the_extras_for_the_rest(base_install, tmp_path):
    graph, inputs = random_graph(0, steps=3)
    np.save(tmp_path / "x.npy", inputs[0])
    for target in ("cpu", "xnnpack"):
        compile_graph(graph, target).save(tmp_path / f"{target}.pte")
    assert "No module named 'torch'" in _run(base_install / "python", "-c", "import torch").stderr

    def lowtide(arguments):
        return _run(base_install / "lowtide", *arguments.split(), cwd=tmp_path)

    ran = lowtide("run cpu.pte x.npy -o y.npz")
    assert (ran.returncode, ran.stderr) == (0, "")
    with np.load(tmp_path / "y.npz") as results:
        for actual, expected in zip(results.values(), evaluate(graph, inputs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert "lowtide[executorch]" in lowtide("run xnnpack.pte x.npy").stderr
    assert "lowtide[torch]" in lowtide("compile model.pt2 -o model.pte").stderr
    assert "lowtide[torch]" in lowtide("targets").stdout

"""Reading `.pt2` files: good ones, mistaken ones, and ones that would run code."""

import io
import json
import pickle
import zipfile
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from support.oracle import assert_graph_matches
from torch import nn

from lowtide import frontend
from lowtide.errors import FormatError, LowtideError
from lowtide.ir.rewrite import specialize
from lowtide.ir.serialize import encode_graph

Pair = namedtuple("Pair", "first second")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="a_package_that_is_not_installed.Pair")
MARK = "open('ran', 'w')"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 3, 3, padding="same")
        self.offset = torch.arange(3.0).view(3, 1)

    def forward(self, x):
        y = self.conv(x) + self.offset
        return {"a (b)": Pair(y.flatten(), nn.functional.interpolate(y, scale_factor=1.5))}


class Marker:
    def __reduce__(self):
        return eval, (MARK,)


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(
        Model(), (torch.randn(1, 2, 8),), dynamic_shapes=({2: torch.export.Dim.DYNAMIC(max=20)},)
    )


@pytest.fixture
def records(exported, tmp_path, monkeypatch):
    """The archive's files by name, to be altered. The test runs in an empty folder."""
    monkeypatch.chdir(tmp_path)
    saved = io.BytesIO()
    torch.export.save(exported, saved)
    with zipfile.ZipFile(saved) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def written(records, path="model.pt2"):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in records.items():
            archive.writestr(f"model/{name}", content)
    return Path(path)


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def test_a_saved_program_imports_as_the_program_does(exported, records):
    loaded = frontend.capture(written(records, "modèle final.bin"))
    graph, signature = frontend.import_program(loaded)
    assert signature == frontend.import_program(exported).signature
    assert encode_graph(graph) == encode_graph(frontend.import_program(exported).graph)
    assert_graph_matches(specialize(graph, {"x_dim2": 8}), loaded.module(), loaded.example_inputs[0])


def edit(records, name, change):
    content = json.loads(records[name])
    change(content)
    records[name] = json.dumps(content)


def substitute(records, old, new):
    text = records["models/model.json"].decode()
    assert old in text
    records["models/model.json"] = text.replace(old, new)


def pickled_weight(records):
    edit(
        records, "data/weights/model_weights_config.json", lambda c: c["config"]["conv.weight"].update(use_pickle=True)
    )
    records["data/weights/weight_0"] = saved(Marker())


def opaque_constant(records):
    entry = {"path_name": "opaque_obj_0", "use_pickle": True}
    edit(records, "data/constants/model_constants_config.json", lambda c: c["config"]["offset"].update(entry))
    records["data/constants/opaque_obj_0"] = pickle.dumps(Marker())


EXECUTABLE = {
    "weight": pickled_weight,
    "constant": opaque_constant,
    "old weights": lambda records: records.update({"data/weights/model.pt": saved(Marker())}),
    "example": lambda records: records.update({"data/sample_inputs/model.pt": saved((Marker(),))}),
    "size": lambda records: substitute(records, '"expr_str": "', f'"expr_str": "{MARK} and '),
    "quoted size": lambda records: substitute(records, '"expr_str": "', f'"expr_str": "Max(\\"{MARK}\\") + '),
    "guard": lambda records: edit(records, "models/model.json", lambda model: model.update(guards_code=[MARK])),
    "name": lambda records: substitute(records, '"x"', f'"x={MARK}"'),
    "function": lambda records: substitute(records, "torch.ops.aten.flatten.using_ints", "torch.os.mkdir"),
    "file operator": lambda records: substitute(records, "aten.flatten.using_ints", "aten.from_file.default"),
}


@pytest.mark.parametrize("where", EXECUTABLE)
def test_code_in_an_archive_is_refused_and_never_runs(records, where):
    EXECUTABLE[where](records)
    with pytest.raises(LowtideError, match=r"could run code|unsupported operators:\n.* at test_archive.py"):
        frontend.capture(written(records))
    assert not Path("ran").exists()


def test_a_damaged_weight_is_noticed(records):
    path, weight = written(records), records["data/weights/weight_0"]
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(FormatError, match=r"damaged.*weight_0 fails its checksum"):
        frontend.capture(path)


def test_compiled_code_in_an_archive_is_not_loaded(records):
    records["data/aotinductor/model/model.so"] = b"not a library"
    assert frontend.import_program(frontend.capture(written(records))).graph.operations


@pytest.mark.filterwarnings("ignore")
def test_other_files_are_named_for_what_they_are(records, capfd):
    script = io.BytesIO()
    torch.jit.save(torch.jit.trace(nn.ReLU(), torch.ones(1)), script)
    contents = {
        "state_dict": saved(Model().state_dict()),
        "pickle": saved(Marker(), _use_new_zipfile_serialization=False),
        "TorchScript": script.getvalue(),
        "ONNX": b"\x08\x0a\x12\x07pytorch",
        "compiled .pte": b"\x18\0\0\0ET12",
        "empty": b"",
        "not a .pt2": b"hello",
        "damaged": written(records).read_bytes()[:-40],
    }
    for kind, content in contents.items():
        Path("file").write_bytes(content)
        with pytest.raises(FormatError, match=rf"{kind}.*export"):
            frontend.capture("file")
    with pytest.raises(LowtideError, match=r"cannot read absent\.pt2: No such file"):
        frontend.capture("absent.pt2")
    assert not Path("ran").exists()
    assert capfd.readouterr() == ("", "")

import json

import numpy as np
import pytest

from lowtide.errors import FormatError, InputError
from lowtide.ir.signature import TENSOR, Signature

A, B, C = (np.full(1, value) for value in range(3))
SIGNATURE = Signature(
    {"x": TENSOR, "gain": ["value", 2], "extras": ["dict", [["mask", TENSOR], ["more", ["list", [TENSOR]]]]]},
    ["dict", [["logits", TENSOR], ["rest", ["tuple", [TENSOR, ["value", None]]]]]],
)
EXTRAS = {"more": [C], "mask": B}


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((A, 2, EXTRAS), {}),
        ((), {"extras": EXTRAS, "x": A}),
        ((A, B, C), {}),
        ((A,), {"extras_more_0": C, "extras_mask": B}),
    ],
)
def test_ways_to_call(args, kwargs):
    assert SIGNATURE.flatten(args, kwargs) == [A, B, C]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((A,), {}, "'extras' is missing"),
        ((A, 2, EXTRAS, A), {}, "4 inputs were given"),
        ((A,), {"x": A}, "'x' is given twice"),
        ((A,), {"extra": EXTRAS}, "'extra' is not one of those"),
        ((A, 3, EXTRAS), {}, "gain was fixed to 2"),
        ((A, 2, {"mask": B}), {}, r"keys \['mask', 'more'\]"),
        ((A, 2, {"mask": B, "more": C}), {}, r"extras\['more'\] must be a list of 1"),
    ],
)
def test_wrong_calls(args, kwargs, message):
    with pytest.raises(InputError, match=message):
        SIGNATURE.flatten(args, kwargs)


def test_results_are_nested_and_named():
    assert SIGNATURE.unflatten([A, B]) == {"logits": A, "rest": (B, None)}
    assert SIGNATURE.output_names == ["logits", "rest_0"]
    assert Signature.flat(["x"], 2).output_names == ["output_0", "output_1"]


def test_json_round_trip():
    assert Signature.from_json(json.loads(json.dumps(SIGNATURE.to_json()))) == SIGNATURE


@pytest.mark.parametrize(
    "result", [None, [], ["tuple", 3], ["dict", [["key"]]], ["dict", [[[], TENSOR]]], ["value", {}]]
)
def test_damaged_json(result):
    with pytest.raises(FormatError, match="signature"):
        Signature.from_json({"parameters": [], "result": result})


def test_tensors_whose_paths_coincide_get_names_of_their_own():
    pair = ["tuple", [TENSOR, TENSOR]]
    signature = Signature({"x": pair, "x_0": TENSOR}, ["dict", [["y", pair], ["y_1", TENSOR]]])
    assert signature.input_names == ["x_0", "x_1", "x_0_2"]
    assert signature.output_names == ["y_0", "y_1", "y_1_2"]

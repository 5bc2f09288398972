"""The base classes of OpenVINO's tests and of the operator suite that runs on every backend."""

from __future__ import annotations

import unittest
from collections.abc import Callable
from typing import Any, TypeVar

import pytest
import torch

from lowtide.testing.flows import Flow
from lowtide.testing.operators import DELEGATE_CALL
from lowtide.testing.session import SESSION
from lowtide.testing.tester import Tester

Test = TypeVar("Test", bound=Callable[..., Any])


class BaseOpenvinoOpTest(unittest.TestCase):
    device = "CPU"
    atol = 1e-3
    rtol = 1e-3

    def execute_layer_test(
        self, module: Any, sample_inputs: Any, expected_partitions: int = 1, assert_output_equal: bool = True
    ) -> None:
        tester = Tester(module, sample_inputs, "openvino", device=self.device).export().to_edge_transform_and_lower()
        tester.check_count({DELEGATE_CALL: expected_partitions}).to_executorch().serialize()
        if assert_output_equal:
            tester.run_method_and_compare_outputs(atol=self.atol, rtol=self.rtol)


class OperatorTest:
    """Its tests take the `flow` fixture."""

    def _test_op(self, model: Any, inputs: Any, flow: Flow, generate_random_test_inputs: bool = False) -> None:
        tester = flow.tester(model, inputs).export().to_edge_transform_and_lower()
        if flow.is_delegated:
            tester.check([DELEGATE_CALL])
        tester.to_executorch().serialize().run_method_and_compare_outputs(num_runs=1 + generate_random_test_inputs)


def operator_test(cls: Any) -> Any:
    """Has pytest collect the class, whatever its name."""
    cls.__test__ = True
    return cls


def dtype_test(test: Test) -> Test:
    """The test runs for each `--flow-dtype`. Ported tests expect only float32 by default."""
    names = SESSION.dtypes or ["float32"]
    return pytest.mark.parametrize("dtype", [getattr(torch, name) for name in names], ids=names)(test)

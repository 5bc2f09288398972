"""The names that ExecuTorch's test files import, as presets over `lowtide.testing.Tester`.

A file is ported by changing its import lines. An argument that Lowtide cannot honour raises `HarnessError`.
"""

from lowtide.testing.executorch import common
from lowtide.testing.executorch.common import CompileSpec
from lowtide.testing.executorch.pipelines import (
    EthosU55PipelineINT,
    EthosU65PipelineINT,
    EthosU85PipelineINT,
    OpNotSupportedPipeline,
    TosaPipelineFP,
    TosaPipelineINT,
    VgfPipeline,
)
from lowtide.testing.executorch.quantizers import (
    Quantize,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
)
from lowtide.testing.executorch.suites import BaseOpenvinoOpTest, OperatorTest, dtype_test, operator_test
from lowtide.testing.executorch.testers import ArmTester, Export, Tester
from lowtide.testing.flows import Flow as TestFlow

__all__ = [
    "ArmTester", "BaseOpenvinoOpTest", "CompileSpec", "EthosU55PipelineINT", "EthosU65PipelineINT",
    "EthosU85PipelineINT", "Export", "OpNotSupportedPipeline", "OperatorTest", "Quantize", "TestFlow", "Tester",
    "TosaPipelineFP", "TosaPipelineINT", "VgfPipeline", "common", "dtype_test",
    "get_symmetric_a16w8_quantization_config", "get_symmetric_quantization_config", "operator_test",
]  # fmt: skip

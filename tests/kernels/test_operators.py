"""Every operator and the whole pooling family, in generated code, against PyTorch."""

import pytest
from support.kernels import PROCESSORS, run_kernels
from support.oracle import arrays, assert_results_match, graph_of, pytorch_results
from support.pooling import HARD_CASES, pooling_cases

from lowtide.testing.cases import OPERATOR_CASES

RANDOM_POOLS = list(pooling_cases(200, 2, dtypes=("float32", "float16", "bfloat16"), indices=True, non_finite=True))


@pytest.mark.parametrize("case", [*OPERATOR_CASES.values(), *HARD_CASES, *RANDOM_POOLS], ids=lambda case: case.name)
def test_matches_pytorch_on_every_processor(case):
    model, inputs = case.build()
    graph, expected = graph_of(model, inputs), pytorch_results(model, inputs)
    for processor in PROCESSORS.values():
        assert_results_match(run_kernels(graph, arrays(inputs), processor), expected)

"""A model that PT2E trained with quantization."""

import numpy as np
import timm
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from support.oracle import graph_of, pytorch_results
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval, qat_utils
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import lowtide


def only_for_conv2d(helper):
    return lambda model, conv, *args, **options: helper(model, conv, *args, **options) if conv is F.conv2d else model


def test_batch_norms_that_still_count_batches(monkeypatch):
    # torchao spends most of its time tracing patterns for three kinds of convolution that this model lacks.
    for name in ("_fuse_conv_bn_qat_helper", "_fold_conv_bn_qat_helper"):
        monkeypatch.setattr(qat_utils, name, only_for_conv2d(getattr(qat_utils, name)))
    torch.manual_seed(0)
    inputs = (torch.randn(2, 3, 8, 8),)
    model = nn.Sequential(timm.layers.ConvNormAct(3, 8, 3), timm.layers.ConvNormAct(8, 4, 1)).train()
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True, is_qat=True))
    trained = prepare_qat_pt2e(torch.export.export(model, inputs).module(check_guards=False), quantizer)
    trained(*inputs)
    converted = move_exported_model_to_eval(convert_pt2e(trained))
    exported = torch.export.export(converted, inputs)
    assert exported.graph.find_nodes(op="call_function", target=torch.ops.aten.add_.Tensor)

    step = graph_of(exported, None).operations[-2].quant.scale
    results = lowtide.compile(exported)(*inputs)
    np.testing.assert_allclose(results, pytorch_results(converted, inputs)[0], atol=2.01 * step)

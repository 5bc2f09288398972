"""Operators whose result's size depends on values, and the detectors that are built of them."""

import pytest
import torch
from support.oracle import assert_results_match, pytorch_results
from support.stock import Function
from torch import nn
from torchvision.ops import batched_nms, box_convert, nms, roi_align

import lowtide

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def check(model, *calls):
    """Gives the length of the first result in each call."""
    program, lengths = lowtide.compile(model, calls[0]), []
    for inputs in calls:
        results = program.run(*inputs)
        assert_results_match(results, pytorch_results(model, inputs))
        lengths.append(len(results[0]))
    return lengths


def draws(*shape):
    random = torch.Generator().manual_seed(0)
    x = torch.randint(-2, 3, shape, generator=random).float()
    return [(x,), (x * 0,), (x.abs() + 1,)]


def test_masks_may_pick_some_none_or_all():
    def picks(x):
        rows = x[:, 0, 0] > 0
        return x.nonzero(), torch.where(x > 0), x[x > 0], x[rows], x[:, x[0] > 0], x.half().masked_select(x[0, 0] > 0)

    assert check(Function(picks), *draws(3, 4, 5))[1:] == [0, 60]


def test_masks_beside_other_indices():
    def picks(x):
        rows, columns = x[:, 0, 0] > 0, x[0, 0].argmax()[None]
        return x[rows, :, columns], x[rows, rows], x[rows, x[:, :, 0].argmax(1)[rows]], x[x[..., 0] > 0, columns]

    assert check(Function(picks), *draws(4, 4, 5))[1:] == [0, 4]


def test_distinct_values_and_slices():
    def distinct(x):
        both = {"return_inverse": True, "return_counts": True}
        return (
            x.unique(**both),
            x.long().unique(),
            x.unique(dim=0, **both),
            x.unique_consecutive(**both),
            x.unique_consecutive(dim=0, **both),
        )

    assert check(Function(distinct), *draws(30, 2))[:2] == [5, 1]


def test_values_that_a_mask_picked_are_written_back():
    def doubled(x):
        y, mask = x.clone(), x > 0
        y[mask] = x[mask].cumsum(0)
        return y, x[mask].sort(descending=True)[0]

    check(Function(doubled), *draws(4, 5))


class Detector(nn.Module):
    """As YOLO: a box and scores for every cell, a threshold, then suppression within each class."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(8, 4 + 5, 3, padding=1)

    def forward(self, features):
        cells = self.head(features)[0].flatten(1).T
        centres = torch.cartesian_prod(*map(torch.arange, features.shape[2:])).flip(1) + cells[:, :2].sigmoid()
        boxes = box_convert(torch.cat([centres, cells[:, 2:4].exp() * 4], 1) * 8, "cxcywh", "xyxy")
        scores, classes = cells[:, 4:].sigmoid().max(1)
        likely = scores > 0.6
        boxes, scores, classes = boxes[likely], scores[likely], classes[likely]
        kept = batched_nms(boxes, scores, classes, 0.45)
        best = nms(boxes, scores, 0.1)[:20]
        return boxes[kept], scores[kept], classes[kept], roi_align(features, [boxes[best]], 2, 1 / 8)


def test_a_detector_with_suppression_gives_pytorchs_boxes():
    torch.manual_seed(0)
    features = torch.randn(1, 8, 36, 40)
    # Torchvision changes its method at 1,000 boxes.
    few, many, none = check(Detector().eval(), (features * 0.5,), (features * 3,), (features * 0,))
    assert none == 0 < few < many

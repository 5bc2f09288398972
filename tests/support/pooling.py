"""Pooling cases: random ones, and those of a kind that has broken other compilers."""

from lowtide.testing.cases import Call, Case, Data, pooling_cases

__all__ = ["HARD_CASES", "pooling_cases"]


def _case(name, data, *steps):
    return Case(name, steps, (data,))


def _nn(name, **options):
    return Call(f"nn.{name}", options)


HARD_CASES = [
    _case(
        "default stride",
        Data((1, 2, 14, 14)),
        _nn("Conv2d", in_channels=2, out_channels=4, kernel_size=3),
        _nn("ReLU"),
        _nn("MaxPool2d", kernel_size=[2]),
    ),
    _case("partial last window", Data((1, 8, 11, 13), "negative"), _nn("MaxPool2d", kernel_size=2, ceil_mode=True)),
    _case("skipped cells", Data((1, 3, 10, 11), channels_last=True), _nn("MaxPool2d", kernel_size=2, stride=4)),
    _case("counted padding", Data((1, 4, 9, 9)), _nn("AvgPool2d", kernel_size=5, stride=1, padding=2)),
    _case(
        "uncounted overhang", Data((1, 2, 6, 6)), _nn("AvgPool2d", kernel_size=3, stride=2, padding=1, ceil_mode=True)
    ),
    _case("dropped last window", Data((1, 2, 5, 5)), _nn("AvgPool2d", kernel_size=2, padding=1, ceil_mode=True)),
    _case("window past the input", Data((2, 5, 7)), _nn("AvgPool1d", kernel_size=12, ceil_mode=True)),
    _case("sum of windows", Data((1, 3, 4, 6)), _nn("AvgPool2d", kernel_size=2, divisor_override=1)),
    _case(
        "dilated, then ReLU", Data((1, 3, 13, 13)), _nn("MaxPool2d", kernel_size=3, stride=2, dilation=3), _nn("ReLU")
    ),
    _case(
        "zeros in a maximum",
        Data((1, 2, 5, 5), "negative"),
        _nn("ZeroPad2d", padding=1),
        _nn("MaxPool2d", kernel_size=2),
    ),
    _case("uneven bins", Data((1, 2, 13, 10)), _nn("AdaptiveAvgPool2d", output_size=(5, 6))),
    _case("three axes", Data((1, 2, 6, 7, 8)), _nn("MaxPool3d", kernel_size=3, stride=2, padding=1)),
    _case(
        "tied indices",
        Data((1, 2, 12), "ties"),
        _nn("MaxPool1d", kernel_size=3, stride=1, padding=1, dilation=2, return_indices=True),
    ),
    _case("NaN in a maximum", Data((1, 2, 6, 6), "nan"), _nn("MaxPool2d", kernel_size=2, stride=1)),
    _case("long 16-bit mean", Data((2, 1000), "ones", "bfloat16"), Call("torch.mean", {"dim": 1})),
    _case("very long mean", Data((1, 300, 350)), Call("torch.mean", {"dim": [1, 2]})),
]

"""A small case for each imported operator and its notable variants."""

from __future__ import annotations

from lowtide.testing.cases.case import Case, Data

IMAGE = Data((2, 4, 6, 7))
SIGNAL = Data((2, 4, 11))
VOLUME = Data((1, 4, 4, 5, 6))
TOKENS = Data((2, 5, 8))
MATRIX = Data((4, 6))
VECTOR = Data((6,))
ROW = Data((4, 1, 7))
HEADS = Data((2, 4, 5, 8))
POSITIVE = Data(IMAGE.shape, "positive")
INTEGERS = Data(IMAGE.shape, "integers")
COUNTS = Data(IMAGE.shape, "counts")
TIES = Data(IMAGE.shape, "ties")
MASK = Data(IMAGE.shape, "mask")
NAN = Data(IMAGE.shape, "nan")
INFINITE = Data(IMAGE.shape, "infinite")
INDICES = Data((2, 5), "indices")
SOUND = Data((2, 200))
_BAG = "nn.EmbeddingBag(3, 8, padding_idx=1)"


def _code(name: str, source: str, *inputs: Data, layer: str | None = None) -> Case:
    return Case(name, (source,), inputs or (IMAGE,), layer)


def _layer(name: str, layer: str, *inputs: Data) -> Case:
    return _code(name, f"self.layer({', '.join('xyzw'[: len(inputs) or 1])})", *inputs, layer=f"nn.{layer}")


def _functions(names: str, *inputs: Data, prefix: str = "torch") -> list[Case]:
    return [_code(name, f"{prefix}.{name}({', '.join('xyz'[: len(inputs)])})", *inputs) for name in names.split()]


_CONVOLUTIONS = [
    _layer("conv1d", "Conv1d(4, 6, 3, stride=2, padding=1)", SIGNAL),
    _layer("conv2d", "Conv2d(4, 6, 3, padding=1)"),
    _layer("conv2d pointwise", "Conv2d(4, 6, 1, bias=False)"),
    _layer("conv2d strided", "Conv2d(4, 6, (3, 2), stride=(2, 3), padding=(1, 0))"),
    _layer("conv2d dilated", "Conv2d(4, 6, 3, dilation=2, padding=2)"),
    _layer("conv2d grouped", "Conv2d(4, 6, 3, groups=2)"),
    _layer("conv2d depthwise", "Conv2d(4, 4, 3, padding=1, groups=4)"),
    _layer("conv2d depthwise multiplier", "Conv2d(4, 8, 3, stride=2, groups=4)"),
    _layer("conv2d same", "Conv2d(4, 6, (4, 3), padding='same', dilation=(1, 2))"),
    _layer("conv2d unbatched", "Conv2d(4, 6, 3, padding='valid')", Data((4, 6, 7))),
    _layer("conv2d reflect", "Conv2d(4, 6, 3, padding=1, padding_mode='reflect')"),
    _layer("conv3d", "Conv3d(4, 6, 3, stride=(1, 2, 2), padding=1)", VOLUME),
    _layer("conv3d depthwise", "Conv3d(4, 4, (3, 1, 1), padding=(1, 0, 0), groups=4)", VOLUME),
    _layer("conv_transpose1d", "ConvTranspose1d(4, 6, 5, stride=3, padding=1)", SIGNAL),
    _layer("conv_transpose2d", "ConvTranspose2d(4, 6, 2, stride=2)"),
    _layer("conv_transpose2d overlapping", "ConvTranspose2d(4, 6, 4, stride=2, padding=1)"),
    _layer("conv_transpose2d output_padding", "ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1)"),
    _layer("conv_transpose2d grouped dilated", "ConvTranspose2d(4, 6, 3, stride=(1, 2), dilation=2, groups=2)"),
    _layer("conv_transpose3d", "ConvTranspose3d(4, 2, (1, 2, 3), stride=2, bias=False)", VOLUME),
]

_PRODUCTS = [
    _layer("linear", "Linear(6, 5)", MATRIX),
    _layer("linear on tokens", "Linear(8, 5, bias=False)", TOKENS),
    _code("matmul", "x @ y", HEADS, Data((4, 8, 3))),
    _code("matmul by a weight", "x @ self.layer.weight", TOKENS, layer="nn.Linear(3, 8)"),
    _code("matmul of vectors", "x @ y, y @ x.T, y @ y", MATRIX, VECTOR),
    _layer("bilinear", "Bilinear(8, 3, 4)", TOKENS, Data((2, 5, 3))),
    _code("bmm", "torch.bmm(x, y.mT)", TOKENS, TOKENS),
    _code("addmm", "torch.addmm(x, y.t(), y, beta=0.5, alpha=2)", VECTOR, MATRIX),
    _code("einsum", "torch.einsum('bhqd,bhkd->bhqk', x, y)", HEADS, HEADS),
    _code("einsum of three", "torch.einsum('...ij,j,kj->k...', x, y, z)", Data((2, 3, 6)), VECTOR, MATRIX),
    _code("attention", "F.scaled_dot_product_attention(x, y, z)", HEADS, HEADS, HEADS),
    _code("attention causal", "F.scaled_dot_product_attention(x, y, y, is_causal=True, scale=0.3)", HEADS, HEADS),
    _code("attention masked", "F.scaled_dot_product_attention(x, x, x, y)", HEADS, Data((2, 1, 5, 5), "mask")),
    _code("attention biased", "F.scaled_dot_product_attention(x, x, x, y)", HEADS, Data((5, 5))),
    _code("attention grouped", "F.scaled_dot_product_attention(x, y, y, enable_gqa=True)", HEADS, Data((2, 2, 3, 8))),
    _layer("multi-head attention", "MultiheadAttention(8, 2, batch_first=True)", TOKENS, TOKENS, TOKENS),
    _layer("transformer layer", "TransformerEncoderLayer(8, 2, 16, batch_first=True)", TOKENS),
    _layer("lstm", "LSTM(8, 6, batch_first=True)", TOKENS),
    _layer("lstm stacked", "LSTM(8, 6, num_layers=2, bidirectional=True, proj_size=3)", TOKENS),
    _layer("lstm cell", "LSTMCell(6, 5)", MATRIX),
    _layer("gru", "GRU(8, 6, batch_first=True)", TOKENS),
    _layer("gru with a state", "GRU(8, 6, bidirectional=True, bias=False)", TOKENS, Data((2, 5, 6))),
    _layer("gru cell", "GRUCell(6, 5)", MATRIX),
    _layer("rnn", "RNN(8, 6, num_layers=2)", TOKENS),
    _layer("rnn relu", "RNN(6, 5, nonlinearity='relu')", MATRIX),
]

_NORMALIZATIONS = [
    _layer("batch_norm", "BatchNorm2d(4)"),
    _layer("batch_norm after conv", "Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True))"),
    _layer("batch_norm before linear", "Sequential(nn.BatchNorm1d(6), nn.Linear(6, 5))", MATRIX),
    _layer("batch_norm untracked", "BatchNorm2d(4, track_running_stats=False)"),
    _layer("layer_norm", "LayerNorm(8)", TOKENS),
    _layer("layer_norm over two axes", "LayerNorm((6, 7), elementwise_affine=False)"),
    _layer("group_norm", "GroupNorm(2, 4)"),
    _layer("instance_norm", "InstanceNorm2d(4, affine=True)"),
    _layer("instance_norm tracked", "InstanceNorm1d(4, track_running_stats=True)", SIGNAL),
    _layer("rms_norm", "RMSNorm(8)", TOKENS),
    _layer("local_response_norm", "LocalResponseNorm(3)"),
    _code("normalize", "F.normalize(x, dim=1)"),
    _code("softmax", "x.softmax(-1)"),
    _code("softmax on channels", "x.softmax(1)"),
    _code("log_softmax", "x.log_softmax(-1)"),
]

_ACTIVATIONS = [
    *_functions("relu relu6 hardtanh leaky_relu rrelu elu selu celu gelu silu mish", IMAGE, prefix="F"),
    *_functions("hardsigmoid hardswish softplus softsign logsigmoid hardshrink softshrink", IMAGE, prefix="F"),
    _code("gelu tanh", "F.gelu(x, approximate='tanh')"),
    _code("softplus with a threshold", "F.softplus(x, beta=2, threshold=1)"),
    _code("threshold", "F.threshold(x, 0.25, -1.0)"),
    _code("glu", "F.glu(x, 1)"),
    _code("prelu", "F.prelu(x, self.layer.bias)", layer="nn.Linear(1, 4)"),
    _layer("dropout", "Sequential(nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout(), nn.ReLU())"),
]

_ARITHMETIC = [
    *_functions("add sub mul maximum minimum", IMAGE, ROW),
    *_functions("div floor_divide remainder fmod", IMAGE, POSITIVE),
    *_functions("abs neg sign floor ceil round trunc square exp expm1 exp2 erf erfc sigmoid tanh", IMAGE),
    *_functions("sin cos sinh cosh", IMAGE),
    *_functions("sqrt rsqrt reciprocal log log2 log10 log1p tan", POSITIVE),
    *_functions("atan asinh", IMAGE),
    *_functions("atan2", IMAGE, ROW),
    _code("asin, acos and atanh", "x = x.clamp(-0.75, 0.75); x.asin(), x.acos(), x.atanh()"),
    _code("acosh", "(x + 1).acosh()", POSITIVE),
    _code("arithmetic with numbers", "(2 - x) * 3 / 7 + 1"),
    _code("add with alpha", "torch.add(x, y, alpha=0.5) - torch.sub(x, y, alpha=2)", IMAGE, ROW),
    _code("div trunc", "torch.div(x, y, rounding_mode='trunc')", IMAGE, POSITIVE),
    _code("pow", "x**y", POSITIVE, IMAGE),
    _code("pow by numbers", "x**2, x**3, x**0.5, x**-1, x**1.7, 2**x", POSITIVE),
    _code("round to decimals", "x.round(decimals=1)"),
    _code("clamp", "x.clamp(-0.5, 0.75), x.clamp_min(0.25), x.clamp_max(0.25)"),
    _code("clamp by tensors", "x.clamp(-y, y)", IMAGE, POSITIVE),
    _code("addcmul", "torch.addcmul(x, x, y, value=0.5)", IMAGE, ROW),
    _code("lerp", "torch.lerp(x, y, 0.25)", IMAGE, ROW),
    _code("nan_to_num", "x.nan_to_num(1.0) + y.nan_to_num(0.0, 5.0, -5.0)", NAN, INFINITE),
    _code("in-place arithmetic", "x = x + 1; x *= y; x -= 2; x /= 3; x.clamp_(-1, 1).sigmoid_()", IMAGE, ROW),
]

_LOGIC = [
    *_functions("eq ne lt le gt ge", TIES, TIES),
    *_functions("logical_and logical_or logical_xor", MASK, TIES),
    *_functions("bitwise_and bitwise_or bitwise_xor", INTEGERS, INTEGERS),
    *_functions("logical_not bitwise_not", MASK),
    *_functions("isinf isfinite", INFINITE),
    *_functions("isnan", NAN),
    _code("where", "torch.where(x > 0, x, y)", IMAGE, ROW),
    _code("where with numbers", "torch.where(x, 1.5, -1)", MASK),
    _code("masked_fill", "x.masked_fill(y, -2.0)", IMAGE, MASK),
    _code("boolean arithmetic", "x + y, x * y, (x & y) | ~x", MASK, MASK),
    _code("integer arithmetic", "x * y - x.abs() + 3, x.clamp(-2, 5), x**2, x**y", INTEGERS, COUNTS),
    _code("integer division", "x // y, x % y, x.div(y, rounding_mode='trunc'), x.fmod(y), x / y", INTEGERS, COUNTS),
    _code("shifts", "x << y, x >> y, x >> 1", INTEGERS, COUNTS),
    _code("type promotion", "x + y, y * 0.5, z * x, z + y, y > 0.5", IMAGE, INTEGERS, MASK),
    _code("cast to integers", "(x * 3).long(), x.int(), x.bool()"),
    _code("cast to float", "x.float() + y.type_as(z)", Data(IMAGE.shape, "counts", "uint8"), MASK, IMAGE),
    _code("cast to float16", "x.half().float()"),
]

_REDUCTIONS = [
    _layer("max_pool2d", "MaxPool2d(3, 2, 1)"),
    _layer("avg_pool2d", "AvgPool2d(3, 1, 1)"),
    _layer("adaptive_avg_pool2d", "AdaptiveAvgPool2d((4, 3))"),
    _layer("adaptive_max_pool2d", "AdaptiveMaxPool2d((4, 3))"),
    _code("max_unpool1d", "F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2)", SIGNAL),
    _code("max_unpool2d", "F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(6, 7))"),
    _code("max_unpool3d", "F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2)", Data((1, 2, 4, 4, 6))),
    *_functions("mean sum max min argmax argmin var std", IMAGE),
    _code("amax and amin", "x.amax((1, 3)), x.amin(-1, keepdim=True)"),
    _code("aminmax", "*x.aminmax(dim=1), *x.aminmax()"),
    _code("prod", "x.prod(1)"),
    _code("sum of integers", "x.sum(1), y.sum((2, 3))", INTEGERS, MASK),
    _code("cumsum of integers", "x.cumsum(1), y.cumsum(-1)", INTEGERS, MASK),
    _code("argmax on an axis", "x.argmax(1), x.argmin(-1, keepdim=True)", TIES),
    _code("max with indices", "*x.max(1), *x.min(2, keepdim=True)", TIES),
    _code("var on axes", "x.var((2, 3), correction=0), *torch.std_mean(x, 1, keepdim=True)"),
    _code("any and all", "x.any(1), x.all(-1), x.any()", MASK),
    _code("vector_norm", "x.norm(dim=1), x.norm(1, -1), torch.linalg.vector_norm(x, torch.inf, (2, 3))"),
    _code("logsumexp", "x.logsumexp(1)"),
]

_RESIZES = [
    _code("resize nearest", "F.interpolate(x, scale_factor=2)"),
    _code("resize nearest uneven", "F.interpolate(x, size=(9, 5))"),
    _code("resize nearest-exact", "F.interpolate(x, scale_factor=1.7, mode='nearest-exact')"),
    _code("resize bilinear", "F.interpolate(x, scale_factor=2, mode='bilinear')"),
    _code("resize bilinear uneven", "F.interpolate(x, scale_factor=(1.6, 0.7), mode='bilinear')"),
    _code("resize bilinear corners", "F.interpolate(x, size=(11, 10), mode='bilinear', align_corners=True)"),
    _code("resize bicubic", "F.interpolate(x, size=(9, 5), mode='bicubic')"),
    _code("resize antialiased", "F.interpolate(x, size=(4, 3), mode='bilinear', antialias=True)"),
    _code("resize linear", "F.interpolate(x, size=16, mode='linear')", SIGNAL),
    _code("resize trilinear", "F.interpolate(x, size=(5, 7, 4), mode='trilinear')", VOLUME),
    _code("resize area", "F.interpolate(x, size=(4, 4), mode='area')"),
    _code("pixel_shuffle", "F.pixel_shuffle(x, 2)"),
    _code("pixel_unshuffle", "F.pixel_unshuffle(x, 2)", Data((2, 3, 4, 6))),
    _code("channel_shuffle", "F.channel_shuffle(x, 2)"),
]

_MOVEMENT = [
    _code("reshape", "x.reshape(8, -1), x.view(2, 2, 2, 42), x.flatten(1), x.unflatten(2, (2, 3))"),
    _code("squeeze", "x.unsqueeze(0).squeeze(2).clone()", ROW),
    _code("permute", "x.permute(0, 2, 3, 1).contiguous()"),
    _code("transpose", "x.transpose(1, 3), x.movedim(0, -1)"),
    _code("expand", "x.expand(2, -1, 3, -1)", ROW),
    _code("repeat", "x.repeat(2, 1, 3), x.tile(2)", MATRIX),
    _code("repeat_interleave", "x.repeat_interleave(2, 1)"),
    _code("slice", "x[:, 1:3, -4:, :-2], x.narrow(3, 2, 3)"),
    _code("slice strided", "x[..., ::2, 1::3]"),
    _code("select", "x[:, -1], x[1, ..., 2]"),
    _code("split", "*x.split([1, 3], 1), *x.chunk(3, -1)"),
    _code("unbind", "x.unbind(0)"),
    _code("cat", "torch.cat([x, y, x], 1)", IMAGE, Data((2, 3, 6, 7))),
    _code("stack", "torch.stack([x, y], -2)", IMAGE, IMAGE),
    _code("flip", "x.flip(1, 3)"),
    _code("roll", "x.roll((-2, 3), (2, 3)), x.roll(5)"),
    _code("pad", "F.pad(x, (1, 2, 0, 3), value=0.5)"),
    _code("pad cropping", "F.pad(x, (-1, 2, 1, -2, 1, 0))"),
    _code("pad reflect", "F.pad(x, (2, 1, 3, 0), 'reflect')"),
    _code("pad replicate", "F.pad(x, (2, 1, 0, 3), 'replicate')"),
    _code("pad circular", "F.pad(x, (2, 1, 1, 3), 'circular')"),
    _code("diagonal", "x.diagonal(1, 2, 3), x.diagonal(-1, 3, 1)"),
    _code("unfold", "x.unfold(3, 3, 2)"),
    _code("im2col", "F.unfold(x, (2, 3), padding=1, stride=2)"),
    _code("unfold in long runs", "x.unfold(1, 40, 16)", Data((2, 100))),
    _code("fold", "F.fold(x, (6, 7), (2, 3), dilation=(2, 1), padding=1, stride=(1, 2))", Data((2, 12, 24))),
    _code("triu and tril", "x.triu(1), x.tril()"),
    _code("created tensors", "x + torch.arange(7) + torch.ones_like(x) + x.new_full((6, 1), 2.0) + torch.eye(6, 7)"),
    _code("write to a slice", "x = x * 2; x[:, 1:3] += y; x[..., 0] = 1; x", IMAGE, Data((2, 1, 7))),
    _code("write to a strided slice", "x = torch.zeros_like(y); x[..., 1::2] = y[..., :3]; x", IMAGE, IMAGE),
    _code("write through a view", "x = x + 1; y = x[0]; x.view(8, 42).t().relu_(); x, y"),
]

_INDEXING = [
    _layer("embedding", "Embedding(3, 8)", INDICES),
    _code("index_select", "x.index_select(2, y)", IMAGE, Data((5,), "indices")),
    _code("gather", "x.gather(1, y)", IMAGE, Data((2, 3, 5, 7), "indices")),
    _code("index by a list", "x[:, [3, 0, -1]]"),
    _code("index by a tensor", "x[:, y - 2]", IMAGE, INDICES),
    _code("index by two tensors", "x[:, y, :, y[0]], x[:, :, y, y]", IMAGE, INDICES),
    _code("index by a fixed mask", "x[:, torch.tensor([True, False, True, True])]"),
    _code("assign by a mask", "x = x + 0; x[y] = 0.5; x", IMAGE, MASK),
    _code("assign by a list", "x = x + 0; x[:, [2, 0]] = y; x", IMAGE, Data((2, 6, 7))),
    _code("assign by a tensor", "x = x + 0; x[:, y.argmax(0)[:1] - 4] = y[0, 0]; x", IMAGE, MATRIX),
    _code("index_put adding", "x.index_put((y[0] % 2, y[1] - 2), z, True)", IMAGE, INDICES, Data((5, 1, 7))),
    _code("assign by two tensors", "x = x + 0; x[:, y[:1], :, y[1:2] - 1] = 3; x", IMAGE, Data((5,), "indices")),
    _code("index_copy", "x.index_copy(2, y, z)", IMAGE, Data((1,), "indices"), Data((2, 4, 1, 7))),
    _code("index_add", "x.index_add(1, y, z, alpha=2)", IMAGE, Data((5,), "indices"), Data((2, 5, 6, 7))),
    _code("index_fill", "x.index_fill(-1, y, 2.5)", IMAGE, Data((5,), "indices")),
    _code("scatter", "x.scatter(1, y, -x), x.scatter(3, y, 2.0)", IMAGE, Data((2, 1, 6, 7), "indices")),
    _code("scatter_add", "x.scatter_add(2, y, -x)", IMAGE, Data((1, 4, 5, 6), "indices")),
    _code("embedding_bag", "self.layer(x)", INDICES, layer=_BAG),
    _code("embedding_bag by offsets", "self.layer(x.flatten(), x[0].cumsum(0) - x[0, 0])", INDICES, layer=_BAG),
    _code("one_hot", "F.one_hot(x, 3)", INDICES),
]

_SEQUENCES = [
    _code("cumsum", "x.cumsum(1), x.cumsum(-1)"),
    _code("cumprod", "x.cumprod(1), x.cumprod(-1)"),
    _code("cummax and cummin", "*x.cummax(1), *x.cummin(-1)", TIES),
    _code("logcumsumexp", "x.logcumsumexp(1), x.logcumsumexp(-1)"),
    _code("topk", "*x.topk(3), *x.topk(2, 1, largest=False)"),
    _code("sort", "*x.sort(stable=True), x.argsort(stable=True, dim=1, descending=True)", TIES),
    _code("median", "*x.median(2), x.median(), *x.nanmedian(3), *x.kthvalue(2)"),
    _code("mode", "x.mode()[0]", INTEGERS),
    _code("searchsorted", "torch.searchsorted(x.sort()[0], y, right=True)", MATRIX, Data((4, 3))),
    _code("bucketize", "torch.bucketize(x, torch.tensor([-1.0, 0.0, 0.5, 1.0]))", TIES),
    _code("nonzero_static", "torch.nonzero_static(x, size=30)", Data((4, 9), "mask")),
]

_SPECTRA = [
    _code("fft", "z = torch.fft.fft(x, dim=1); z.real, z.imag, torch.fft.ifft(z * z, n=6, norm='ortho').abs()"),
    _code("rfft2 and irfft2", "torch.fft.irfft2(torch.fft.rfft2(x) * torch.fft.rfft2(y).conj(), (6, 7))", IMAGE, IMAGE),
    _code("stft", "x.stft(64, 16, 48, torch.hann_window(48), return_complex=True)[..., :-1].abs() ** 2", SOUND),
    _code("istft", "torch.complex(x, y).istft(12, 4, window=torch.hann_window(12))", *[Data((2, 7, 9))] * 2),
    _code("complex arithmetic", "z = torch.complex(x, y); torch.view_as_real((z / (z + 3j)).exp() - z**2)", IMAGE, ROW),
    _code("polar", "z = torch.polar(x, y.tanh()); z.angle(), (z @ z.mT).real, z.sum(1).imag", POSITIVE, IMAGE),
]

OPERATOR_CASES: dict[str, Case] = {
    case.name: case
    for family in (
        _CONVOLUTIONS, _PRODUCTS, _NORMALIZATIONS, _ACTIVATIONS, _ARITHMETIC, _LOGIC, _REDUCTIONS, _RESIZES, _MOVEMENT,
        _INDEXING, _SEQUENCES, _SPECTRA,
    )
    for case in family
}  # fmt: skip

"""The processors that can be named. LLVM does not say which features a name has, so the table does."""

from __future__ import annotations

import re

from lowtide.errors import LowtideError
from lowtide.kernels.processor import Processor, host_processor

_AVX2 = "avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
# For each architecture, the names that share a set of features. The first name is the default.
_NAMES = {
    "x86_64": {
        _AVX2: "x86-64-v3 haswell broadwell skylake znver1 znver2 znver3",
        f"{_AVX2} avxvnni": "alderlake raptorlake meteorlake arrowlake gracemont sierraforest",
        _AVX512: "x86-64-v4 skylake-avx512",
        f"{_AVX512} avx512vnni": "cascadelake icelake-client icelake-server tigerlake sapphirerapids znver4 znver5",
        "sse4.2": "x86-64-v2 goldmont tremont",
    },
    "aarch64": {
        "neon": "generic cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73",
        "neon dotprod": "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a510 cortex-a520 cortex-a710 "
        "cortex-a715 cortex-a720 cortex-x1 cortex-x2 cortex-x3 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 "
        "apple-m1 apple-m2 apple-m3",
    },
}


def named_processor(triple: str | None, cpu: str | None) -> Processor:
    """With neither, this machine's."""
    if triple is None and cpu is None:
        return host_processor()
    triple = triple or host_processor().triple
    architecture = triple.partition("-")[0].replace("arm64", "aarch64")
    if architecture not in _NAMES or not re.fullmatch(r"\w+(-[\w.]+){1,3}", triple):
        raise LowtideError(f"cannot export for {triple!r}: give a triple such as x86_64-linux-gnu or aarch64-linux-gnu")
    features = {name: shared for shared, names in _NAMES[architecture].items() for name in names.split()}
    cpu = cpu or next(iter(features))
    if cpu not in features:
        raise LowtideError(f"{cpu!r} is not a known {architecture} processor: choose from {', '.join(features)}")
    return Processor(triple, cpu, frozenset(features[cpu].split()))

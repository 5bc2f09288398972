"""The platforms and processors that can be named. Code uses only the features listed, which no system withholds."""

from __future__ import annotations

import re

from lowtide.c_export.variants import can_be_asked_for
from lowtide.errors import LowtideError
from lowtide.kernels.processor import Processor, host_processor, instruction_set_of

_X86, _ARM64, _ARM32 = "x86_64", "(?:aarch64|arm64)", "arm(?:v7[al]?)?"
_VENDOR, _VERSION = "(?:-(?:unknown|pc|none|w64))?", r"(\d+(?:\.\d+){0,2})?"
# Every platform that the tests link, as people spell it, and as LLVM needs it: it reads a triple's parts by position.
# An Apple system without a version gets the first that all of its 64-bit processors have.
_PLATFORMS = {
    f"{_X86}{_VENDOR}-linux(?:-gnu|-musl)?": "x86_64-unknown-linux-gnu",
    f"{_ARM64}{_VENDOR}-linux(?:-gnu|-musl)?": "aarch64-unknown-linux-gnu",
    f"{_ARM32}{_VENDOR}-linux-(?:gnu|musl)eabihf": "armv7-unknown-linux-gnueabihf",
    f"{_X86}{_VENDOR}-linux-android\\d*": "x86_64-unknown-linux-android",
    f"{_ARM64}{_VENDOR}-linux-android\\d*": "aarch64-unknown-linux-android",
    f"{_ARM32}{_VENDOR}-linux-androideabi\\d*": "armv7-unknown-linux-androideabi",
    f"{_X86}-apple-(?:macosx?{_VERSION}|darwin[\\d.]*)": "x86_64-apple-macosx{}",
    f"{_ARM64}-apple-(?:macosx?{_VERSION}|darwin[\\d.]*)": "arm64-apple-macosx{}",
    f"{_ARM64}-apple-ios{_VERSION}": "arm64-apple-ios{}",
    f"{_ARM64}-apple-ios{_VERSION}-simulator": "arm64-apple-ios{}-simulator",
    f"{_X86}{_VENDOR}-windows(?:-msvc)?": "x86_64-pc-windows-msvc",
    f"{_ARM64}{_VENDOR}-windows(?:-msvc)?": "aarch64-pc-windows-msvc",
    f"{_X86}{_VENDOR}-(?:mingw32|windows-gnu)": "x86_64-w64-windows-gnu",
}
_LEAST_VERSIONS = {"macosx": "11.0", "ios": "14.0"}
PLATFORMS = [triple.format("").replace("-unknown", "") for triple in _PLATFORMS.values()]


def _normalized(triple: str) -> str:
    for pattern, full in _PLATFORMS.items():
        if match := re.fullmatch(pattern, triple, re.ASCII | re.IGNORECASE):
            least = next((version for system, version in _LEAST_VERSIONS.items() if system in full), "")
            return full.format(next(filter(None, match.groups()), least))
    raise LowtideError(f"cannot export for {triple!r}: choose from {', '.join(PLATFORMS)}, or a Cortex-M's triple")


def named_processor(triple: str | None, cpu: str | None) -> Processor:
    """With neither, this machine's."""
    if triple is None and cpu is None:
        return host_processor()
    triple = _normalized(triple) if triple else host_processor().triple
    kind = instruction_set_of(triple)
    assert kind
    features = {name: shared for shared, names in kind.named.items() for name in names.split()}
    cpu = cpu.strip().lower() if cpu else next(iter(features))
    if cpu not in features:
        raise LowtideError(
            f"{cpu!r} is not a known {kind.architectures[0]} processor: choose from {', '.join(features)}"
        )
    return Processor(triple, cpu, frozenset(features[cpu].split()))


def named_variants(triple: str | None, cpus: str | None) -> list[Processor]:
    """Those of a list with commas, the plainest first."""
    processors = [named_processor(triple, cpu) for cpu in (cpus.split(",") if cpus else [None])]
    first, *others = processors = sorted(processors, key=lambda processor: len(processor.features))
    if len({processor.features for processor in processors}) < len(processors):
        raise LowtideError(f"an object cannot tell some of {cpus} apart, as they have the same instructions: name one")
    if not all(can_be_asked_for(it, first.triple) for other in others for it in other.features - first.features):
        raise LowtideError(f"an object for {first.triple} cannot ask which processor it is on: name one")
    return processors

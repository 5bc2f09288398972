"""An ExecuTorch program of one or more methods, to and from the bytes of a `.pte` file."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from lowtide.errors import FormatError
from lowtide.formats import container, flat
from lowtide.formats.container import Blob
from lowtide.formats.pte_schema import DTYPES, IN_SEGMENT, PROGRAM, SCALAR_TYPES
from lowtide.formats.segments import lay_out
from lowtide.ir.limits import MAX_RANK
from lowtide.ir.pieces import Tail
from lowtide.ir.signature import DEFAULT_METHOD, choose_method

T = TypeVar("T")

SCALARS_SPEC = "lowtide.scalars"
MAX_AXIS = 2**31 - 1
MAX_ARENA_BYTES = 1 << 38
SLACK = 64  # XNNPACK's kernels may read this far past a tensor
COPY = "aten::copy_"
SET_SIZES = "aten::empty.out"  # gives a dynamic tensor its sizes, and leaves its cells alone

_WORK_ARENA, _STATE_ARENA = 1, 2  # as ExecuTorch numbers them, which shares the second among methods
_SCALARS = {bool: "Bool", int: "Int", float: "Double", str: "String"}


@dataclass(frozen=True, eq=False)
class TensorValue:
    """A constant if it has `data`. Otherwise it lives at `offset` in the arena. Dynamic `sizes` are upper bounds.

    One with the name of a piece of `state` lives in the state's arena, and loading the method copies any `data` there.
    """

    dtype: np.dtype
    sizes: tuple[int, ...]
    dynamic: bool = False
    offset: int = 0
    data: np.ndarray | None = None
    state: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize


@dataclass(frozen=True)
class List:
    """Doubles and booleans are literal. The other kinds hold indices of values, with -1 for an absent tensor."""

    kind: Literal["IntList", "DoubleList", "BoolList", "TensorList", "OptionalTensorList"]
    items: tuple[Any, ...]

    @property
    def references(self) -> tuple[int, ...]:
        if self.kind in ("DoubleList", "BoolList"):
            return ()
        return tuple(item for item in self.items if item != -1 or self.kind != "OptionalTensorList")


Value: TypeAlias = TensorValue | List | bool | int | float | str | None


@dataclass(frozen=True)
class KernelCall:
    """`args` are the schema's arguments, outs included, and then the return value."""

    operator: str  # "aten::add.out"
    args: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class DelegateCall:
    """`args` are the inputs and then the outputs.

    For a backend that takes no scalars, an argument may be a vector of one that shares its place in the arena with a
    scalar. The spec `SCALARS_SPEC` then lists the arguments again, in decimal, with the scalars themselves.
    """

    backend: str
    data: bytes | bytearray | memoryview | Tail
    specs: Mapping[str, bytes]
    args: tuple[int, ...]

    @property
    def payload(self) -> memoryview:
        """The `data` of a call that was read from a file."""
        assert not isinstance(self.data, Tail)
        return memoryview(self.data)


@dataclass(frozen=True)
class Jump:
    """Skips the next `count` calls if its one argument, a boolean or a tensor of one, is false."""

    args: tuple[int, ...]
    count: int


Call: TypeAlias = KernelCall | DelegateCall | Jump


@dataclass(frozen=True, eq=False)
class StoredProgram:
    """One method. All of a file's methods see its `named_data`."""

    values: Sequence[Value]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    calls: Sequence[Call]
    arena_bytes: int
    named_data: Mapping[str, Blob] = field(default_factory=dict)
    name: str = DEFAULT_METHOD
    state_bytes: int = 0

    @property
    def state(self) -> dict[str, int]:
        """The index of each piece of state, by its name."""
        return {it.state: index for index, it in enumerate(self.values) if isinstance(it, TensorValue) and it.state}

    @property
    def delegates(self) -> list[DelegateCall]:
        return [call for call in self.calls if isinstance(call, DelegateCall)]

    def tensor(self, index: int) -> TensorValue:
        value = item_at(self.values, index)
        require(isinstance(value, TensorValue), "a value that should be a tensor is not")
        assert isinstance(value, TensorValue)
        return value


def with_members(values: Sequence[Value], indices: Iterable[int]) -> Iterator[int]:
    """The indices, and those that the lists among them hold."""
    for index in indices:
        yield index
        if isinstance(value := values[index], List):
            yield from value.references


def write_program(*methods: StoredProgram) -> memoryview:
    tensors = (value for method in methods for value in method.values if isinstance(value, TensorValue))
    constants = [tensor.data for tensor in tensors if tensor.data is not None]
    payloads = [call.data for method in methods for call in method.delegates]
    named = {key: blob for method in methods for key, blob in method.named_data.items()}
    layout = lay_out(constants, payloads, list(named.values()), SLACK)
    constant_numbers, segment_numbers = itertools.count(1), itertools.count(1)
    offsets = {"segment": 0, "offsets": [0, *layout.constant_offsets]}
    record = {
        "plans": [_plan_record(method, constant_numbers, segment_numbers) for method in methods],
        "constant_buffer": [],
        "inline_payloads": [],
        "segments": [{"offset": offset, "size": size} for offset, size in layout.segments],
        "constants": offsets,
        "named_data": [{"key": key, "segment": next(segment_numbers)} for key in named],
    }
    if any(method.state_bytes for method in methods):
        record["mutable_segments"] = [offsets]  # initial values lie among the constants, and are numbered with them
    return container.pack(flat.write(PROGRAM, record, container.IDENTIFIER), layout.blobs)


def _plan_record(program: StoredProgram, constants: Iterator[int], segments: Iterator[int]) -> flat.Record:
    _check_arena(program.arena_bytes + program.state_bytes)
    operators: dict[str, int] = {}
    numbers = {call: number for number, call in enumerate(program.delegates)}

    def instruction(position: int, call: Call) -> flat.Record:
        if isinstance(call, Jump):
            return {"condition": call.args[0], "destination": position + 1 + call.count}
        index = numbers[call] if isinstance(call, DelegateCall) else operators.setdefault(call.operator, len(operators))
        return {"index": index, "args": call.args}

    instructions = [{"call": (type(call).__name__, instruction(at, call))} for at, call in enumerate(program.calls)]
    return {
        "name": program.name,
        "containers": {"inputs": "", "outputs": ""},
        "values": [{"value": _value_record(value, constants)} for value in program.values],
        "inputs": program.inputs,
        "outputs": program.outputs,
        "chains": [{"inputs": program.inputs, "outputs": program.outputs, "instructions": instructions}],
        "operators": [{"name": name.partition(".")[0], "overload": name.partition(".")[2]} for name in operators],
        "delegates": [
            {
                "backend": call.backend,
                "payload": {"location": IN_SEGMENT, "segment": next(segments)},
                "specs": [{"key": key, "value": list(value)} for key, value in call.specs.items()],
            }
            for call in numbers
        ],
        "arenas": [0, program.arena_bytes, *([program.state_bytes] if program.state_bytes else [])],
    }


def _value_record(value: Value, constants: Iterator[int]) -> tuple[str, flat.Record]:
    if value is None:
        return "Null", {}
    if isinstance(value, List):
        return value.kind, {"items": value.items}
    if not isinstance(value, TensorValue):
        return _SCALARS[type(value)], {"value": value}
    check_sizes(value.sizes)
    record = {"scalar_type": SCALAR_TYPES[value.dtype], "sizes": value.sizes, "dim_order": range(len(value.sizes))}
    if value.data is not None:
        record["constant"] = next(constants)
    if value.state:
        record["extra"] = {"name": value.state}
    if value.state or value.data is None:
        high, low = divmod(value.offset, 1 << 32)
        arena = _STATE_ARENA if value.state else _WORK_ARENA
        record |= {
            "allocation": {"arena": arena, "offset_low": low, "offset_high": high},
            "dynamic": int(value.dynamic),
        }
    return "Tensor", record


def check_sizes(sizes: tuple[int, ...]) -> None:
    if len(sizes) > MAX_RANK or not all(0 <= size <= MAX_AXIS for size in sizes):
        raise FormatError(f"a tensor has shape {sizes!s:.200}; the limits are {MAX_RANK} axes of {MAX_AXIS:,} cells")


def _check_arena(size: int) -> None:
    if not 0 <= size <= MAX_ARENA_BYTES:
        raise FormatError(f"the program's tensors need {size:,} bytes; the limit is {MAX_ARENA_BYTES >> 30} GiB")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(f"the file is damaged: {problem}")


def item_at(items: Sequence[T], index: int) -> T:
    require(0 <= index < len(items), f"index {index} points at nothing")
    return items[index]


def _part(data: memoryview, offset: int, size: int) -> memoryview:
    require(offset + size <= len(data) and offset % container.ALIGNMENT == 0, "a segment or constant is out of place")
    return data[offset : offset + size]


def read_methods(file: memoryview) -> dict[str, StoredProgram]:
    """The methods by name, with every index, offset and size checked. Their data are views of `file`."""
    flatbuffer, rest = container.unpack(file)
    record = flat.read(PROGRAM, flatbuffer)
    require(record["version"] == 0 and record["constants"], "it has no table of constants, or the wrong version")
    segments = [_part(rest, segment["offset"], segment["size"]) for segment in record["segments"]]
    constants = (item_at(segments, record["constants"]["segment"]), record["constants"]["offsets"])
    named = {entry["key"]: item_at(segments, entry["segment"]) for entry in record["named_data"]}
    methods = {}
    for plan in record["plans"]:
        require(len(plan["chains"]) == 1 and len(plan["arenas"]) in (2, 3), "a method has other chains or arenas")
        arenas = {_WORK_ARENA: 0, _STATE_ARENA: 0} | dict(enumerate(plan["arenas"]))
        for size in arenas.values():
            _check_arena(size)
        values = [_read_value(entry["value"], arenas, *constants) for entry in plan["values"]]
        instructions = enumerate(plan["chains"][0]["instructions"])
        calls = [_read_call(entry["call"], position, plan, segments) for position, entry in instructions]
        name, inputs, outputs = plan["name"], plan["inputs"], plan["outputs"]
        methods[name] = StoredProgram(
            values, inputs, outputs, calls, arenas[_WORK_ARENA], named, name, arenas[_STATE_ARENA]
        )
        _check_references(methods[name])
    require(0 < len(methods) == len(record["plans"]), "it has no method, or two of one name")
    return methods


def read_program(file: memoryview, method: str | None = None) -> StoredProgram:
    methods = read_methods(file)
    return methods[choose_method(methods, method)]


def plain_value(kind: Any, record: flat.Record) -> Value:
    return List(kind, record["items"]) if "items" in record else record.get("value")


def kernel_call(plan: flat.Record, call: flat.Record) -> KernelCall:
    operator = item_at(plan["operators"], call["index"])
    return KernelCall(".".join(filter(None, [operator["name"], operator["overload"]])), call["args"])


def _read_value(entry: Any, arenas: Mapping[int, int], constants: memoryview, offsets: Sequence[int]) -> Value:
    require(entry, "a value is empty")
    kind, record = entry
    if kind != "Tensor":
        return plain_value(kind, record)
    sizes = record["sizes"]
    check_sizes(sizes)
    require(record["scalar_type"] in DTYPES and record["dynamic"] in (0, 1), "a tensor has an unknown type")
    require(record["dim_order"] == tuple(range(len(sizes))), "a tensor is not row-major")
    dtype = DTYPES[record["scalar_type"]]
    nbytes = math.prod(sizes) * dtype.itemsize
    _check_arena(math.prod(max(size, 1) for size in sizes))
    data, allocation, state = None, record["allocation"], record["extra"]["name"] if record["extra"] else ""
    if record["constant"]:
        data = np.frombuffer(_part(constants, item_at(offsets, record["constant"]), nbytes), dtype).reshape(sizes)
        if not state:
            return TensorValue(dtype, sizes, data=data)
    arena = _STATE_ARENA if state else _WORK_ARENA
    require(allocation and allocation["arena"] == arena, "a tensor has no place")
    offset = allocation["offset_high"] << 32 | allocation["offset_low"]
    require(offset + nbytes <= arenas[arena] and offset % 16 == 0, "a tensor lies outside the arena")
    return TensorValue(dtype, sizes, bool(record["dynamic"]), offset, data, state)


def _read_call(entry: Any, position: int, plan: flat.Record, segments: Sequence[memoryview]) -> Call:
    require(entry, "an instruction is empty")
    kind, call = entry
    if kind == "Jump":
        require(position < call["destination"] <= len(plan["chains"][0]["instructions"]), "a jump leads nowhere")
        return Jump((call["condition"],), call["destination"] - position - 1)
    if kind == "KernelCall":
        return kernel_call(plan, call)
    require(kind == "DelegateCall", "it has an instruction that Lowtide does not write")
    delegate = item_at(plan["delegates"], call["index"])
    require(delegate["payload"] and delegate["payload"]["location"] == IN_SEGMENT, "a delegate has no payload")
    specs = {spec["key"]: bytes(spec["value"]) for spec in delegate["specs"]}
    return DelegateCall(delegate["backend"], item_at(segments, delegate["payload"]["segment"]), specs, call["args"])


def _check_references(program: StoredProgram) -> None:
    ends = (value.offset + value.nbytes for value in program.values if isinstance(value, TensorValue))
    require(program.arena_bytes <= max(ends, default=0) + 4096, "its arena is larger than its tensors need")
    for index in (*program.inputs, *program.outputs):
        require(program.tensor(index).data is None, "an input or output is a constant")
    check_indices(program)
    for call in program.delegates:
        for index in call.args:
            program.tensor(index)


def check_indices(program: StoredProgram) -> None:
    for value in program.values:
        for index in value.references if isinstance(value, List) else ():
            wanted = int if isinstance(value, List) and value.kind == "IntList" else TensorValue
            require(type(item_at(program.values, index)) is wanted, "a list holds a value of the wrong kind")
    for call in program.calls:
        for index in call.args:
            item_at(program.values, index)

"""State that a model keeps outside its buffers, which tracing would freeze. A cache or a log is no such state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from lowtide.errors import UnsupportedError
from lowtide.frontend import trials
from lowtide.frontend.snapshots import Snapshot, has_values, keep_buffers, preserved

_MOST_NAMES = 3


@contextmanager
def watching(model: torch.nn.Module) -> Iterator[list[str]]:
    """The paths of what tracing changes in the model, which is put back afterwards.

    `torch.export` undoes some changes before it returns, so they are noted as `forward` ends.
    """
    entered: list[Snapshot] = []
    changed: list[str] = []
    buffers = dict(model.named_buffers(remove_duplicate=False))  # the importer makes state of these
    real_buffers = set(map(id, buffers.values()))

    def enter(*_: Any) -> None:
        entered.append(Snapshot(model))

    def leave(*_: Any) -> None:
        before, after = entered.pop(), Snapshot(model)
        registered = dict(model.named_buffers(remove_duplicate=False))
        for path in before.changes(after):
            leaf = before.leaves.get(path)
            is_buffer = path in buffers or (id(leaf) in real_buffers and after.leaves.get(path) is leaf)
            changed.extend([] if is_buffer else [path])
            if path in registered:
                owner, name = path.rpartition(".")[::2]
                setattr(model.get_submodule(owner), name, registered[path].clone())  # export fails on an input itself

    # Tracing puts stand-ins in place of parameters and buffers, but writes for real into a tensor found elsewhere.
    with (
        preserved(model, safe=model.parameters()),
        model.register_forward_pre_hook(enter, prepend=True),
        model.register_forward_hook(leave),
    ):
        yield changed


class _Outcome(NamedTuple):
    results: list[Any]
    changed: dict[str, Any]  # each leaf that differs from the fresh model's


class _Unread:
    """Stands for a value that may be added to, and fails at any other use."""

    def _add(self, *_: Any) -> _Unread:
        return self

    def _read(self, *_: Any) -> Any:
        raise TypeError("the value is read")

    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = append = extend = _add
    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = _read


class _Calls:
    """Real calls of one model. The importer judges writes into buffers, so those are undone after each."""

    def __init__(self, model: torch.nn.Module, reset: Callable[[], None]) -> None:
        self.model, self.reset, self.fresh = model, reset, Snapshot(model)
        self._reset_buffers = keep_buffers(model)

    def outcome(self, arguments: Any) -> _Outcome | None:
        try:
            results = trials.run(self.model, *arguments)
        except Exception:  # The model may raise anything.
            return None
        self._reset_buffers()
        now = Snapshot(self.model)
        leaves = {path: now.leaves.get(path, ...) for path in self.fresh.changes(now)}
        return _Outcome(results, {path: x.detach().clone() if has_values(x) else x for path, x in leaves.items()})

    def in_turn(self, *calls: Any) -> list[_Outcome | None]:
        self.reset()
        return [self.outcome(arguments) for arguments in calls]

    def unsettled(self, first: _Outcome, later: _Outcome) -> list[str]:
        """The leaves that a call leaves otherwise when another call came before it."""
        paths = first.changed | later.changed
        a, b = (self.fresh.leaves | outcome.changed for outcome in (first, later))
        return [path for path in paths if not trials.agree(a.get(path, ...), b.get(path, ...), exactly=True)]

    def are_unread(self, paths: list[str], arguments: Any, expected: _Outcome) -> bool:
        """Whether a call, made after the others, gives its results without looking at these leaves."""
        homes = self.fresh.homes | Snapshot(self.model).homes
        try:
            for place, key in (homes[path] for path in paths if path in homes):
                place.write(place.read() | {key: _Unread()})
        except (TypeError, ValueError):  # a random generator takes no stand-in
            return False
        outcome = self.outcome(arguments)
        return outcome is not None and trials.agree(outcome.results, expected.results, exactly=True)


def refuse_state(model: torch.nn.Module, example: Any, changed: list[str], safe: list[torch.Tensor]) -> None:
    """Two inputs are run in both orders. Neither the results nor what the model goes on to read may depend on that."""
    if any(parameter.is_meta for parameter in model.parameters()):  # the importer has the better message
        return
    other = trials.varied(example)
    with preserved(model, safe) as reset:
        calls = _Calls(model, reset)
        other_first, example_later = calls.in_turn(other, example)
        if other_first is None:
            other = example
            other_first, example_later = calls.in_turn(example, example)
        example_first, other_later = calls.in_turn(example, other)
        if example_first is None or other_first is None:
            raise UnsupportedError(
                f"the model changes {_listed(changed)} when it is called, and model(*example_inputs) fails, so it is "
                "not known whether that is state. Give example inputs that the model accepts"
            )
        unsettled, results_agree = [], True
        for first, later in ((example_first, example_later), (other_first, other_later)):
            unsettled += calls.unsettled(first, later) if later else []
            results_agree &= later is not None and trials.agree(first.results, later.results, exactly=True)
        if not results_agree or (unsettled and not calls.are_unread(unsettled, example, example_first)):
            raise UnsupportedError(
                f"the model keeps state from one call to the next in {_listed(unsettled or changed)}, which compiling "
                "would freeze. Hold it with register_buffer, pass the state in and out as a tensor, or reset it "
                "as forward starts"
            )


def _listed(paths: list[str]) -> str:
    names = list(dict.fromkeys(path.partition("[")[0] for path in paths))
    return ", ".join(map(repr, names[:_MOST_NAMES])) + (" and more" if len(names) > _MOST_NAMES else "")

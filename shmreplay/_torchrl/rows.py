"""Between TensorDicts and rows: each element of a TensorDict's batch is one row."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from .._arguments import brief
from .._values.batch import Batch
from .._values.field import Field
from .._values.schema import RESERVED

Key = tuple[str, ...]

INDEX, WEIGHT = "index", "priority_weight"
MASK = ("collector", "mask")  # false where a collector has padded its trajectories
_ESCAPE = "key:"


class _Spec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class RowFormat:
    """What an example says about every row. `fields` is for `ReplayBuffer.create`.

    Rows may come with `priority_key`, `index` and `priority_weight` beside the example's keys.
    """

    def __init__(self, example: TensorDictBase, priority_key: Key) -> None:
        require_tensordict("example", example)
        self._not_stored = {priority_key, (INDEX,), (WEIGHT,), MASK}
        self._row: dict[Key, _Spec] = {}
        # A nested TensorDict may have batch dimensions of its own, such as one for agents.
        self._nested_axes: dict[Key, torch.Size] = {}
        # Sorted, so that examples which differ only in order can join the same buffer.
        for key, value in sorted(_entries(example), key=lambda entry: entry[0]):
            if key in ((INDEX,), (WEIGHT,)):
                raise ValueError(
                    f"example: sample() sets {label(key)}, so it cannot be stored; "
                    "rename it, or exclude it from the example"
                )
            if isinstance(value, torch.Tensor):
                self._row[key] = _Spec(value.shape[example.ndim :], value.dtype)
            else:
                self._nested_axes[key] = value.batch_size[example.ndim :]
        self.fields = _by_field_name({key: _field(key, spec) for key, spec in self._row.items()})
        # What a step has only if the policy ran: the environment writes its own under "next".
        self._policy_keys = {
            key
            for key in self._row
            if key[0] != "next" and ("next", *key) not in self._row and key[-1] != "action"
        }

    def values(self, data: TensorDictBase) -> dict[str, Any]:
        """The keywords for `ReplayBuffer.extend`, with all of the batch dimensions as one."""
        rows, axes = data.batch_size.numel(), data.ndim
        return _by_field_name(
            {key: t.reshape(rows, *t.shape[axes:]) for key, t in self._tensors(data).items()}
        )

    def _tensors(self, data: TensorDictBase) -> dict[Key, torch.Tensor]:
        """One for each of the example's keys."""
        if isinstance(data, LazyStackedTensorDict) and data.tensordicts:
            parts = [self._tensors(member) for member in data.tensordicts]  # whose keys may differ
            return {key: torch.stack([p[key] for p in parts], data.stack_dim) for key in parts[0]}
        given = {key: value for key, value in _entries(data) if isinstance(value, torch.Tensor)}
        if unknown := given.keys() - self._row.keys() - self._not_stored:
            raise KeyError(
                f"expected only the example's keys, got also {_labels(unknown)}; add these to "
                "the example, or exclude them from the data, as a collector's postproc can"
            )
        if missing := self._row.keys() - given.keys():
            given |= self._blanks_for(missing, data, device=next(iter(given.values()), data).device)
        return {key: given[key] for key in self._row}

    def _blanks_for(
        self, missing: set[Key], data: TensorDictBase, device: torch.device | None
    ) -> dict[Key, torch.Tensor]:
        """A collector's random steps call no policy, so they lack its outputs, such as `loc`.

        Floats are NaN, since 0 would be a log-probability like any other.
        """
        excused = self._policy_keys if "collector" in data else set()
        if required := missing - excused:
            raise KeyError(
                f"expected all of the example's keys, got no {_labels(required)}; "
                "set these in the data, or exclude them from the example"
            )
        return {
            key: torch.full(
                data.batch_size + spec.shape,
                torch.nan if spec.dtype.is_floating_point else 0,
                dtype=spec.dtype,
                device=device,
            )
            for key, spec in self._row.items()
            if key in missing
        }

    def tensordict(self, batch: Batch) -> TensorDictBase:
        """A batch of CPU tensors in the example's nesting and dtypes, with its ids as `index`."""
        shape = batch.ids.shape
        nodes: dict[Key, Any] = {(): TensorDict(batch_size=shape, device="cpu")}
        for key, axes in self._nested_axes.items():
            nodes[key] = TensorDict(batch_size=shape + axes, device="cpu")
            nodes[key[:-1]].set(key[-1], nodes[key])
        for key, spec in self._row.items():
            value: Any = batch
            for name in _field_path(key):
                value = value[name]
            nodes[key[:-1]].set(key[-1], value.to(spec.dtype))
        result: TensorDictBase = nodes[()].set(INDEX, batch.ids)
        return result


def require_tensordict(name: str, value: object) -> None:
    if not isinstance(value, TensorDictBase):
        raise TypeError(
            f"{name}: expected a TensorDict, got {type(value).__name__}; "
            "write TensorDict(values, batch_size), or call a tensorclass's to_tensordict()"
        )


def largest_in_each_row(data: TensorDictBase, key: Key) -> torch.Tensor | None:
    """A vector, or None if no row has the key."""
    values: torch.Tensor | None = data.get(key, None)
    if values is not None:
        each = values.shape[data.ndim :].numel()
        return values.detach().reshape(data.batch_size.numel(), each).amax(dim=1)
    members = data.tensordicts if isinstance(data, LazyStackedTensorDict) else ()
    if any(largest_in_each_row(member, key) is not None for member in members):
        raise _in_only_some([key])
    return None


def _entries(node: Any, parent: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every tensor and nested TensorDict."""
    if isinstance(node, LazyStackedTensorDict):
        _require_same_keys(node, parent)
    for name, value in node.items():
        key = (*parent, name)
        if isinstance(value, TensorDictBase):
            yield key, value
            yield from _entries(value, key)
        elif isinstance(value, torch.Tensor) and not value.is_nested:
            yield key, value
        else:
            raise TypeError(
                f"key {label(key)}: expected a tensor of fixed shape or a TensorDict, got "
                f"{type(value).__name__}; encode it as numbers, or exclude it"
            )


def _require_same_keys(stack: Any, parent: Key) -> None:
    """A lazy stack hides the keys that only some of its members have."""
    common = set(stack.keys())
    for member in stack.tensordicts:
        if isinstance(member, LazyStackedTensorDict):
            _require_same_keys(member, parent)
        if some := set(member.keys()) - common:
            raise _in_only_some([(*parent, name) for name in some])


def _in_only_some(keys: Collection[Key]) -> KeyError:
    return KeyError(
        f"expected the same keys in every row, got {_labels(keys)} in only some; "
        "set these in all, or exclude them"
    )


def _field(key: Key, spec: _Spec) -> Field:
    if spec.dtype == torch.bfloat16:
        return Field(spec.shape, store_as=spec.dtype)
    try:
        return Field.like(torch.zeros(spec.shape, dtype=spec.dtype))
    except TypeError:
        raise TypeError(
            f"key {label(key)}: expected bool, integers or floats, got {spec.dtype}; "
            "convert it, or exclude it"
        ) from None


def _field_path(key: Key) -> Key:
    """A name that a buffer would refuse gets a prefix, as does one that has the prefix already."""
    first = key[0]
    escaped = first in RESERVED or first.startswith(("_", _ESCAPE))
    return (_ESCAPE + first, *key[1:]) if escaped else key


def _by_field_name(items: dict[Key, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, item in items.items():
        *parents, last = _field_path(key)
        node = tree
        for name in parents:
            node = node.setdefault(name, {})
        node[last] = item
    return tree


def label(key: Key) -> str:
    return brief(key[0] if len(key) == 1 else key)


def _labels(keys: Collection[Key]) -> str:
    return ", ".join(map(label, sorted(keys)))

"""`SharedReplayBuffer`: the calls that TorchRL makes on a replay buffer."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, NoReturn, Self, overload

import torch
from numpy.typing import ArrayLike
from tensordict import TensorDictBase

from .._arguments import FilePath, brief, flag, integer, real
from .._buffer import CreateOptions
from .._replay.buffer import ReplayBuffer
from .._shm.handle import refuse_option
from .._values.nesting import map_tree
from .._values.types import Numbers
from . import checkpoint
from .rows import INDEX, MASK, WEIGHT, RowFormat, label, largest_in_each_row, require_tensordict


class Storage(NamedTuple):
    """What collectors and trainers read from a buffer's `storage`."""

    device: torch.device
    max_size: int


class SharedReplayBuffer:
    """Stands in for TorchRL's TensorDict replay buffers, and shares priorities between processes.

    One element of `example`'s batch gives the keys, shapes and dtypes of a row. `options` are
    `ReplayBuffer.create`'s, and with `alpha` the buffer is prioritized. `beta`, the exponent of
    the importance weights, may be assigned later. `priority_key` is where losses put their errors.

    `shared` is the `ReplayBuffer` itself. A pickle holds its name, and no rows.
    """

    def __init__(
        self,
        example: TensorDictBase,
        capacity: int,
        *,
        batch_size: int | None = None,
        beta: float = 0.4,
        priority_key: str | tuple[str, ...] = "td_error",
        **options: Any,
    ) -> None:
        _require_known(options)
        self.beta = real("beta", beta, 0)
        self._batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)
        self._priority_key = _as_key(priority_key)
        self._format = RowFormat(example, self._priority_key)
        self.shared = ReplayBuffer.create(
            self._format.fields, capacity, batch_size=batch_size, **options
        )
        self._prioritized = self.shared._access.prioritized
        self._write_count_offset = 0  # the shared count of added rows can only rise

    @property
    def batch_size(self) -> int | None:
        """The default for `sample`."""
        return self._batch_size

    @property
    def write_count(self) -> int:
        """How many rows all processes have added.

        `empty` and loading reset it for this object and later copies, not for running workers.
        """
        return self.shared.stats()["added"] + self._write_count_offset

    def _set_write_count(self, count: int) -> None:
        self._write_count_offset = count - self.shared.stats()["added"]

    @property
    def storage(self) -> Storage:
        """Has only `device`, which is the CPU, and `max_size`."""
        return Storage(torch.device("cpu"), self.shared.capacity)

    _storage = storage  # a multi-process collector takes a buffer without it for uninitialised

    def share(self) -> Self:
        """Does nothing. Collectors call it while `shared` is empty, and so false."""
        return self

    def __setattr__(self, name: str, value: object) -> None:
        if name != "beta":
            refuse_option(self, name)
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self.shared)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} over {self.shared!r}>"

    def add(self, data: TensorDictBase) -> int | torch.Tensor:
        """Store one row, and return its index. A batched environment's step goes to `extend`."""
        require_tensordict("data", data)
        return self.extend(data) if data.ndim else int(self._write(data, update_priority=True))

    def extend(self, data: TensorDictBase, *, update_priority: bool | None = None) -> torch.Tensor:
        """Store each element of the batch as a row, and return their indices in the batch's shape.

        `data[priority_key]`, if it is there, gives the priorities, unless `update_priority=False`.
        A collector's padding is left out, and its indices are -1.
        """
        require_tensordict("data", data)
        if not data.ndim:
            raise ValueError(
                "data: expected a batch dimension, got batch_size []; "
                "set its batch_size, or use add() for one row"
            )
        return self._write(
            data, update_priority is None or flag("update_priority", update_priority)
        )

    def _write(self, data: TensorDictBase, update_priority: bool) -> torch.Tensor:
        values = self._format.values(data)
        wanted = self._prioritized and update_priority
        priority = largest_in_each_row(data, self._priority_key) if wanted else None
        if (mask := data.get(MASK, None)) is None:
            ids = torch.from_numpy(self.shared.extend(**values, priority=priority))
            return ids.reshape(data.batch_size)
        real = mask.reshape(data.batch_size.numel()).bool().cpu()
        values, ids = map_tree(lambda tensor: tensor[real], values), torch.full(real.shape, -1)
        priority = None if priority is None else priority[real]
        ids[real] = torch.from_numpy(self.shared.extend(**values, priority=priority))
        return ids.reshape(data.batch_size)

    @overload
    def sample(
        self, batch_size: int | None = None, return_info: Literal[False] = False
    ) -> TensorDictBase: ...
    @overload
    def sample(
        self, batch_size: int | None, return_info: Literal[True]
    ) -> tuple[TensorDictBase, dict[str, torch.Tensor]]: ...
    @overload
    def sample(
        self, *, return_info: Literal[True]
    ) -> tuple[TensorDictBase, dict[str, torch.Tensor]]: ...
    def sample(
        self, batch_size: int | None = None, return_info: bool = False
    ) -> TensorDictBase | tuple[TensorDictBase, dict[str, torch.Tensor]]:
        """Random rows on the CPU, with their `index` and `priority_weight`.

        `return_info` also returns those two in a dict. An empty buffer raises `EmptyError`.
        """
        return_info = flag("return_info", return_info)
        batch = self.shared.sample(batch_size, beta=self.beta, device="cpu")
        data = self._format.tensordict(batch).set(WEIGHT, batch.weights)
        return (data, {INDEX: batch.ids, WEIGHT: batch.weights}) if return_info else data

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.sample()

    def __getitem__(self, index: slice | ArrayLike) -> TensorDictBase:
        """Copy a slice of the rows, oldest first, or the rows that `sample` gave these indices.

        An index whose row is gone raises `KeyError`.
        """
        if isinstance(index, slice):
            return self._format.tensordict(self.shared[index].to("cpu"))
        if isinstance(index, str | tuple):
            raise TypeError(
                f"expected a slice or indices, got {brief(index)}; for a key, write buffer[:][key]"
            )
        ids = torch.as_tensor(index)
        rows = self._format.tensordict(self.shared.get(ids.reshape(-1), device="cpu"))
        result: TensorDictBase = rows.reshape(ids.shape)
        return result

    def update_priority(self, index: ArrayLike, priority: Numbers) -> None:
        """Set these rows' priorities. A row that has been overwritten is passed over."""
        self.shared.update_priorities(index, priority)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set the priorities of `data["index"]` to `data[priority_key]`, which a loss has written.

        A row with several errors gets the largest. In a uniform buffer this does nothing.
        """
        require_tensordict("data", data)
        if not self._prioritized:
            return
        index, priorities = data.get(INDEX, None), largest_in_each_row(data, self._priority_key)
        if index is None:
            raise KeyError(f"data has no {INDEX!r}; set it to what sample() or extend() gave")
        if priorities is None:
            raise KeyError(
                f"data has no {label(self._priority_key)}; pass the TensorDict that the loss was "
                "called on, or create the buffer with the loss's priority_key"
            )
        self.shared.update_priorities(index.reshape(-1), priorities)

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop every row, for all processes."""
        empty_write_count = flag("empty_write_count", empty_write_count)
        self.shared.clear()
        if empty_write_count:
            self._set_write_count(0)

    def append_transform(self, transform: object, *, invert: bool = False) -> NoReturn:
        raise NotImplementedError(_NO_TRANSFORMS)

    def insert_transform(self, index: int, transform: object, *, invert: bool = False) -> NoReturn:
        raise NotImplementedError(_NO_TRANSFORMS)

    def state_dict(self) -> dict[str, Any]:
        """The rows, their priorities and `write_count`, as a tensor and numbers."""
        return checkpoint.save_state(self.shared, self.write_count)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the rows, for all processes, with those of `state_dict()`, under new indices."""
        self._set_write_count(checkpoint.load_state(self.shared, state_dict))

    def dumps(self, path: FilePath) -> None:
        """Save what `state_dict` holds in a directory, without a copy in memory."""
        checkpoint.save_directory(self.shared, self.write_count, path)

    def loads(self, path: FilePath) -> None:
        """As `load_state_dict`, from a directory that `dumps` wrote."""
        self._set_write_count(checkpoint.load_directory(self.shared, path))

    def dump(self, path: FilePath) -> None:
        """`dumps`, by the name that `torchrl.checkpoint` calls."""
        self.dumps(path)

    def load(self, path: FilePath) -> None:
        """`loads`, by the name that `torchrl.checkpoint` calls."""
        self.loads(path)


_NO_TRANSFORMS = (
    "a SharedReplayBuffer runs no transforms; put the transform in the environment or the "
    "collector's postproc, or call it on what sample() returns"
)


def _require_known(options: Mapping[str, Any]) -> None:
    if "transform" in options:
        raise TypeError(_NO_TRANSFORMS)
    known = CreateOptions.__annotations__
    for option in options.keys() - known.keys():
        raise TypeError(
            f"SharedReplayBuffer has no option {option!r}; "
            f"expected beta, priority_key, or one of ReplayBuffer.create's: {', '.join(known)}"
        )


def _as_key(key: object) -> tuple[str, ...]:
    names = key if isinstance(key, tuple) else (key,)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"priority_key: expected a string or a tuple of them, got {brief(key)}")
    return names

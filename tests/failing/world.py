"""What a swept call runs in, and all of that which another process could see."""

import contextlib
import functools
import os
import shutil
import tempfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from support import picture

from shmreplay import (
    Field,
    FormatError,
    Ragged,
    ReplayBuffer,
    SharedQueue,
    TrajectoryBuffer,
    read_log,
)
from shmreplay._ring.plan import Plan
from shmreplay._shm import names
from shmreplay._values.nesting import flatten_tree

LARGE = 99  # rows with this number need more than a store has, so it must grow in mid-call
_BYTES = 100_000
_OURS = f"{os.getpid():06x}"


def mark_automatic_names():
    """So that a draft of ours can be told from another program's."""
    names.secrets = SimpleNamespace(token_hex=lambda n: _OURS + os.urandom(n - 3).hex())


@functools.cache
def _noise(number, size):
    return np.random.default_rng(number).integers(1, 256, size, np.uint8)


def _size(number):
    return _BYTES if number == LARGE else 100 + 10 * number


def _mostly_zeros(number):
    return np.pad(_noise(number, _size(number)), (0, _BYTES - _size(number)))


# For each kind of field: the field, and the value that goes with a row's number.
KINDS = {
    "plain": (Field(3), lambda number: np.full(3, number, np.float32)),
    "narrow": (Field(2, store_as="float16"), lambda number: np.full(2, number, np.float64)),
    "lz4": (Field(_BYTES, "uint8", compress="lz4"), _mostly_zeros),
    "ratio": (Field(500, "uint8", compress="lz4", ratio=1), lambda number: _noise(number, 500)),
    "jpeg": (Field((16, 16, 3), "uint8", compress="jpeg"), lambda number: picture(number, 16, 16)),
    "text": (Field((), str), lambda number: "é" * _size(number)),
    "any length": (Field((None,), "uint8"), lambda number: _noise(number, _size(number))),
}
_value = functools.cache(lambda kind, number: KINDS[kind][1](number))


def digest(batch):
    """A number for each row."""
    sums = [0] * batch.size
    for entry in flatten_tree(dict(batch)):
        rows = entry if isinstance(entry, Ragged) else np.asarray(entry)
        for i, row in enumerate(rows):
            sums[i] = zlib.crc32(row.encode() if isinstance(row, str) else np.array(row), sums[i])
    return sums


def rows_in(buffer):
    """Oldest first, each with its id and its priority."""
    if isinstance(buffer, SharedQueue):
        plan, offer = Plan.of_rows(buffer._layout), buffer._core.offer(0, buffer.capacity, 0)
        arrays, got = plan.allocate(offer.size), plan.nothing_fetched()
        assert offer.copy(plan.core, arrays, got, False)
        batch = buffer._consumer._windows.named({}).batch(plan.completed(arrays, got))
    else:
        batch = buffer.get(range(buffer._ring.end()), partial=True)
    assert len(buffer) == batch.size
    buffer.check()
    prioritized = buffer._layout.alpha is not None
    masses = buffer._core.leaf_values(batch.ids) if prioritized else batch.ids * 0
    return list(zip(batch.ids.tolist(), masses.tolist(), digest(batch), strict=True))


_contents = {}  # by a file's bytes


def _content_of(file):
    """Files of rows have random numbers in them too, so it is their rows that count."""
    if (data := file.read_bytes()).startswith(b"SHMREPLY"):
        return _rows_in_segment(lambda kind: kind.open(file))
    if (key := zlib.crc32(data)) not in _contents:
        _contents[key] = key
        with contextlib.suppress(FormatError):
            if data.startswith((b"SHMRPLOG", b"\x89HDF")):
                _contents[key] = [digest(batch) for batch in read_log(file, 1000)]
    return _contents[key]


def _rows_in_segment(open_as):
    for kind in ReplayBuffer, TrajectoryBuffer, SharedQueue:
        with contextlib.suppress(FormatError, AttributeError), open_as(kind) as buffer:
            return rows_in(buffer)
    return "no rows"


class World(contextlib.ExitStack):
    """A case makes its objects with these methods, and leaves what its call returns in `got`.

    In a world that `is_spoiled`, the last of any `given` values is no value of its field.
    """

    def __init__(self, kinds, is_spoiled=False):
        super().__init__()
        self.kinds, self.is_spoiled, self.has_spoiled = kinds, is_spoiled, False
        self.fields = {kind.replace(" ", "_"): KINDS[kind][0] for kind in kinds}
        self.folder = Path(tempfile.mkdtemp())
        self.callback(shutil.rmtree, self.folder)
        self.name = f"sweep-{os.getpid()}"
        self.callback(Path(f"/dev/shm/shmreplay.{self.name}").unlink, missing_ok=True)
        self.handles, self.looks, self.got = [], {}, None

    def values(self, *numbers):
        """By name, with a leading axis."""
        columns = {kind: [_value(kind, n) for n in numbers] for kind in self.kinds}
        return {
            name: column if field.is_variable else np.array(column)
            for (name, field), column in zip(self.fields.items(), columns.values(), strict=True)
        }

    def given(self, *numbers):
        values = self.values(*numbers)
        last = next(reversed(values))
        return values | {last: self.spoiled(values[last])}

    def given_one(self, number):
        return {name: column[0] for name, column in self.given(number).items()}

    def spoiled(self, column):
        self.has_spoiled = self.is_spoiled
        return [*column[:-1], object()] if self.is_spoiled else column

    def watch(self, buffer):
        """Through a handle of its own, as another process would."""
        self.handles.append(self.enter_context(buffer))
        other = self.enter_context(type(buffer).attach(buffer.name))
        self.looks[f"rows {len(self.handles)}"] = functools.partial(rows_in, other)
        return buffer

    def rows(self, capacity=6):
        """Full, so that any write replaces some."""
        buffer = ReplayBuffer.create(self.fields, capacity, alpha=1, seed=0)
        buffer.extend(**self.values(*range(capacity)), priority=np.arange(1, capacity + 1))
        return self.watch(buffer)

    def episodes(self, capacity=8):
        buffer = TrajectoryBuffer.create(self.fields, self.fields, capacity, alpha=1, seed=0)
        for first in 0, 4:
            obs, action = self.values(*range(first, first + 4)), self.values(1, 2, 3)
            buffer.add_episode(obs, action, np.ones(3), terminated=True, priority=[1, 2, 3])
        return self.watch(buffer)

    def queue(self):
        queue = SharedQueue.create({"number": Field((), "int64")} | self.fields, 8)
        queue.extend(number=np.arange(5), **self.values(*range(5)))
        return self.watch(queue)

    def state(self):
        files = sorted(path for path in self.folder.rglob("*"))
        segments = [
            name for name in os.listdir("/dev/shm") if f"draft-{_OURS}" in name or self.name in name
        ]
        attach = lambda kind: kind.attach(self.name)  # noqa: E731
        return {
            **{title: look() for title, look in self.looks.items()},
            "files": {
                str(f.relative_to(self.folder)): f.is_file() and _content_of(f) for f in files
            },
            "names": [_rows_in_segment(attach) if self.name in n else n for n in segments],
            "got": digest(self.got) if hasattr(self.got, "ids") else self.got,
        }

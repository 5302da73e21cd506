"""The C core. Its sources are in csrc/, and csrc/base/layout.h explains the constants."""

from collections.abc import Callable, Sequence
from collections.abc import Mapping as _Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ._values.types import Numbers, Value

_Array = NDArray[Any]
_Int64 = NDArray[np.int64]
_UInt32 = NDArray[np.uint32]
_DType = np.dtype[Any]
_Arrays = tuple[list[Any], Any, Any, Any]  # outputs, ids, weights, probabilities
_Pieces = tuple[bytes | None, ...]  # for each row and each field in the pool; None leaves one alone
_Heap = tuple[int, int, int, int]  # see `struct heap` in csrc/python/py_heap.c
_Gaps = tuple[_Int64, int]  # for each position of a pair, and the least that they may become
_Links = tuple[_Int64, _Int64 | None, _Int64 | None]

LAYOUT_VERSION: int
SEATS: int
SEATS_END: int
MAX_CAPACITY: int
PRESENCE_BYTE: int
GUARD_BYTE: int
UNLOCKED: int
SHARED: int
EXCLUSIVE: int
FIRST: int
LAST: int
EACH: int
BEFORE: int
AFTER: int
RETURN: int
DISCOUNT: int
TRUNCATED: int
MASK: int
IS_FIRST: int
STEP_ID: int
GAP: int
NO_FUTURE: int
UNIFORM: int
FINAL: int
GEOMETRIC: int
MAX_WINDOW: int
SERIAL_BITS: int
COUNTED: int
COUNT_SHIFT: int
GIVEN: int
LINK_CUT: int
ROW_BYTES: int
STEP_BYTES: int
ID_AT: int
PREVIOUS_AT: int
NEXT_AT: int
WRITER_AT: int
INDEX_AT: int
REWARD_AT: int
TERMINATED_AT: int
TRUNCATED_AT: int

def byte_lock(fd: int, byte: int, kind: int, /) -> bool: ...
def byte_is_locked(fd: int, byte: int, /) -> bool: ...
def sum_backwards(sums: _Array, stops: _Array, lanes: int, decay: float, /) -> None:
    """For [steps, lanes], last step first: `sums[t] += decay * sums[t + 1]` unless `stops[t]`."""

def seatless_token(random_bits: int, /) -> int:
    """A token that names no seat, and so was never alive."""

def pool_bytes(blocks: int, block_bytes: int, /) -> int: ...
def order_bytes(capacity: int, /) -> int: ...
def set_exit_status(status: int, /) -> None:
    """From an exit hook: the interpreter finishes as usual, and exits with the first one set."""

def set_main_thread(ident: int, /) -> None: ...
def safe_point() -> None:
    """Runs the signal handlers that a `Shielded` call has held back, unless it is `whole`."""

class Shielded:
    """Calls `function` with signal handlers held back. If one raises after the function has
    returned, `undo` is called with the result and the tuple of arguments."""

    def __new__(
        cls, function: Callable[..., Any], whole: bool, undo: Callable[[Any, Any], object] | None, /
    ) -> Self: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

def fence() -> None: ...
def index_bytes(capacity: int, prioritized: bool, /) -> int:
    """The bytes of a ring's body that come before its rows."""

def bytes_of(tensor: object, /) -> _Array | None:
    """The memory of a plain, contiguous tensor on the CPU, for as long as it is not resized."""

def cast(to: _Array, source: _Array, /) -> int:
    """Converts, and returns how many numbers came before the first that does not fit."""

class Mapping:
    """A whole file, mapped until the last reference goes. Supports the buffer protocol."""

    def __new__(cls, fd: int, size: int, /) -> Self: ...
    def use_huge_pages(self) -> None: ...
    def expect_random(self) -> None: ...

class Seats:
    """A handle's seat. Methods that need it take it, and raise `ClosedError` once closed."""

    def __new__(cls, mapping: Mapping, lock_fd: int, probe_fd: int, /) -> Self: ...
    def join(self) -> None:
        """Takes a seat if need be, and cleans up after everyone who has died."""
    def close(self) -> bool:
        """False while another thread is inside a call: try again."""
    def watch(self, watcher: Callable[[], None], /) -> None:
        """It is called by `look_around`, and by one in every few thousand writes and samples."""
    def look_around(self) -> None: ...
    def disown(self) -> None: ...
    def seed(self, seed: int, /) -> None: ...
    def random(self) -> int: ...
    def fractions(self, n: int, /) -> NDArray[np.float64]:
        """Random numbers from 0 to 1."""
    def token(self, serial: int, /) -> int: ...
    def is_alive(self, token: int, /) -> bool: ...
    def counters(self) -> _Int64:
        """`_shm.seats.Seat`'s fields for each seat ever used, flat. Needs no seat."""
    def count(self, added: int, sampled: int, /) -> None: ...
    def set_shut_down(self, flag: bool, /) -> None: ...
    def is_shut_down(self) -> bool: ...
    def require_open(self) -> None: ...
    def require_writable(self) -> None: ...
    def arm_bell(self) -> int: ...
    def await_bell(self, armed: int, seconds: float, /) -> None: ...
    def load(self, offset: int, /) -> int: ...
    def compare_swap(self, offset: int, expected: int, value: int, /) -> bool:
        """On a word of the segment. Wakes sleepers."""

class Form:
    """How arguments become columns, each (offset, stored dtype, shape, frames in a value)."""

    def __new__(
        cls,
        names: tuple[str, ...],
        structures: tuple[Any, ...],
        columns: tuple[tuple[int, _DType, tuple[int, ...], int], ...],
        /,
    ) -> Self: ...
    def convert(
        self, values: Sequence[Any], named: _Mapping[str, Any], batched: bool, /
    ) -> list[_Array] | None:
        """An exact array for each column, with a leading axis. None if it needs Python."""
    def scatter(
        self,
        block: _Array,
        values: tuple[Any, ...],
        named: _Mapping[str, Any],
        batched: bool,
        first: int,
        lanes: _Int64,
        /,
    ) -> bool:
        """Stores row i at `first + lanes[i]` of contiguous columns. False if it needs Python."""

class Plan:
    """How a window becomes outputs, each (role, offset, stored, dtype, shape, frames, partner)."""

    def __new__(
        cls,
        outputs: tuple[tuple[int, int, _DType, _DType, tuple[int, ...], int, bool], ...],
        stack: int,
        burn_in: int,
        steps: int,
        stride: int,
        may_end_early: bool,
        timeline: bool,
        across_episodes: bool,
        gamma: float,
        future: int,
        decay: float,
        /,
    ) -> Self: ...
    def allocate(self, n: int, /) -> _Arrays:
        """With every id -1: still to fill."""
    def fits(self, arrays: _Arrays, /) -> bool:
        """Whether they are arrays or tensors that the core can fill as they are."""

class Ring(Seats):
    def __new__(
        cls,
        mapping: Mapping,
        lock_fd: int,
        probe_fd: int,
        /,
        head_at: int,
        rows_at: int,
        capacity: int,
        stride: int,
        episodes: bool,
        alpha: float,  # negative for uniform
        eps: float,
        limiter: tuple[Any, ...],
        pool: tuple[int, ...],  # where; blocks, and their bytes; where references lie, and how many
    ) -> Self: ...
    def write_one(
        self,
        form: Form,
        values: tuple[Any, ...],
        named: _Mapping[str, Any],
        limited: bool,
        leaf_values: _UInt32 | None,
        links: _Links | None,
        /,
    ) -> int:
        """The id, or -1 if the call needs Python: to convert, to wait or to raise."""
    def write_many(
        self,
        form: Form,
        values: tuple[Any, ...],
        named: _Mapping[str, Any],
        limited: bool,
        leaf_values: _UInt32 | None,
        links: _Links | None,
        pieces: _Pieces = ...,
        /,
    ) -> _Int64 | None:
        """The ids, ending in -1 where the free slots ran out. None if nothing was written."""
    def write_step(
        self,
        form: Form,
        obs_form: Form,
        mode: int,  # its place in `_values.autoreset.MODES`
        chains: _Int64,
        lanes: _Int64,
        values: tuple[Any, ...],
        named: _Mapping[str, Any],
        leaf_values: _UInt32 | None,
        info: object,
        /,
    ) -> _Int64 | tuple[_Int64, int] | None:
        """A vector step's ids; with how many lanes have their step, if the free slots ran out.

        None if nothing was written.
        """
    def update(
        self,
        form: Form,
        values: tuple[Any, ...],
        named: _Mapping[str, Any],
        ids: _Int64,
        pieces: _Pieces = ...,
        /,
    ) -> int: ...
    def sample(
        self,
        plan: Plan,
        arrays: _Arrays,
        gaps: _Gaps | None,
        beta: float,
        replace: bool,
        counts: bool,
        among: tuple[int, int] | None,
        /,
    ) -> int:
        """Returns the positions left unfilled. With none, sets the weights and counts the batch."""
    def refill(self, plan: Plan, arrays: _Arrays, size: int, beta: float, counts: bool, /) -> bool:
        """Draws all of a batch of this size anew, with replacement. False if it needs Python."""
    def read(
        self, plan: Plan, arrays: _Arrays, gaps: _Gaps | None, ids: _Int64, any_lap: bool, /
    ) -> bool:
        """Whether some window failed only because a row of it was being rewritten."""
    def fetch(self, field: int, place: int, seal: int, /) -> bytes | None:
        """The pool's bytes for the two words of a reference. None if their row has changed."""
    def is_full(self) -> bool:
        """As full as it can get, which for episodes or compressed fields is below the capacity."""
    def starve(self) -> None:
        """Has the rate limiter let writers through until the next row is sampled."""
    def size(self) -> int:
        """Also recovers processes that died in the middle of something."""
    def glance(self) -> int:
        """The size, without a seat and without changing anything."""
    def span(self) -> tuple[int, int, int, int]:
        """The first and end of ids that cover every slot in use; `gaps_end`; `evicted`."""
    def occupants(self, ids: _Int64, /) -> _Int64:
        """The id now in the slot of each of these; -1 for none, -2 if it is being written."""
    def stamps(self, ids: _Int64, /) -> _Int64:
        """0 for a row that is not stored."""
    def leaf_values(self, ids: _Int64, /) -> _UInt32: ...
    def total_mass(self, least_id: int = 0, /) -> float: ...
    def newest(self, n: int, /) -> tuple[int, int]:
        """The least id of the n newest rows that count, and how many they are; zeros for all."""
    def encode_priorities(self, priorities: NDArray[np.float64], /) -> _UInt32 | int:
        """Leaf values, or the index of the first priority that is refused."""
    def update_priorities(self, ids: Any, priorities: Any, /) -> Any:
        """How many were applied; None, with none applied, if they need converting or refusing."""
    def clear(self) -> None: ...
    def seek(self, id: int, /) -> None:
        """Moves the cursor on, in a ring that nobody else can attach yet."""
    def remove(self, id: int, /) -> bool: ...
    def heap_store(self, heap: _Heap, pieces: list[bytes], checksums: list[int], /) -> _Int64:
        """Evicts the rows whose bytes are in the way, and returns a reference to each piece."""
    def heap_fetch(self, heap: _Heap, position: int, length: int, /) -> bytes | None:
        """None if the heap's cursor has come round to them."""
    def default_leaf_value(self) -> int: ...
    def may_add(self, n: int, /) -> bool: ...
    def may_sample(self, n: int, /) -> bool: ...
    def hold(self, n: int, spread: bool, /) -> tuple[int, int] | None:
        """The first of n held slots, and their spacing."""
    def release(self, first: int, step: int, n: int, /) -> None: ...
    def begin_deferring(self) -> None: ...
    def end_chains(self, chains: _Int64, deferring: bool, /) -> None: ...
    def check(self) -> tuple[str, int] | None: ...

class Queue(Ring):
    """Of a ring's methods, only the writes and those that count or check apply."""

    def take(self, plan: Plan, arrays: _Arrays, least: int, /) -> int:
        """Removes as many rows as fit the arrays, or none if fewer than `least` are there."""
    def keep(self, slots: _UInt32, /) -> int | None:
        """If so many rows are neighbours: removes and holds them, and gives their first id."""
    def let_go(self, slots: _UInt32, /) -> None: ...

class Adder:
    def add(
        self,
        /,
        *values: Value,
        priority: Numbers | None = None,
        timeout: float | None = None,
        **named: Value,
    ) -> int: ...
    def _bind(self, ring: Ring, form: Form, /) -> None: ...

class QueueAdder:
    def add(self, /, *values: Value, timeout: float | None = None, **named: Value) -> int: ...
    def _bind(self, ring: Ring, form: Form, /) -> None: ...

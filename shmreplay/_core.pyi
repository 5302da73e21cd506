"""The C core. Its sources are in csrc/, and csrc/base/layout.h explains the constants."""

from collections.abc import Callable, Iterable
from collections.abc import Mapping as _Mapping
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._values.types import Numbers, Value

_Result = TypeVar("_Result")
_Array = NDArray[Any]
_Int64 = NDArray[np.int64]
_UInt32 = NDArray[np.uint32]
_DType = np.dtype[Any]
_Arrays = tuple[list[Any], Any, Any, Any]  # outputs, ids, weights, probabilities
_Kind = TypeVar("_Kind", bound=_Arrays)
_Links = tuple[_Int64, _Int64 | None, _Int64 | None]

LAYOUT_VERSION: int
SEATS_END: int
MAX_CAPACITY: int
PRESENCE_BYTE: int
GUARD_BYTE: int
LOG_BYTE: int
SUPERVISED_BYTE: int
COLLECTORS_BYTE: int
INCOMING_BYTE: int
FIRST_ADDER_BYTE: int
COPY_OF_AT: int
NEVER: int
IF_A_COPY: int
ALWAYS: int
UPGRADE_BYTE: int
LONGEST_VALUE: int
LARGEST_PAGE: int
UNLOCKED: int
SHARED: int
EXCLUSIVE: int
IN_ROW: int
LENGTHS: int
FIXED: int
NUMBERS: int
TEXT: int
BYTES: int
JPEG: int
MAX_DESKS: int
SERVER_WORDS: int
FIRST: int
LAST: int
EACH: int
BEFORE: int
AFTER: int
JOINED: int
RETURN: int
DISCOUNT: int
TRUNCATED: int
MASK: int
NEXT_MASK: int
IS_FIRST: int
STEP_ID: int
GAP: int
NO_FUTURE: int
UNIFORM: int
FINAL: int
GEOMETRIC: int
BUSY: int
UNBALANCED: int
BY_KEY: int
BY_EPISODE: int
TAKEN_OUT: int
GONE: int
NOT_A_STEP: int
UNALIGNED: int
NO_FRAMES: int
STILL_OPEN: int
TOO_SHORT: int
NO_PARTNER: int
NO_MASS: int
MAX_WINDOW: int
SERIAL_BITS: int
STATE_BITS: int
HELD: int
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
def memory_file(label: str, /) -> int:
    """`os.memfd_create`, which Pythons built against an old libc lack, as conda-forge's do."""

def allocate(fd: int, start: int, size: int, /) -> bool:
    """`fallocate`. False where the file system lacks it; `os.posix_fallocate` would write there."""

def remove_on_dying(lock_fd: int, when: int, /) -> None:
    """When a fatal signal removes this descriptor's name, if nobody else is attached."""

def sum_backwards(sums: _Array, stops: _Array, lanes: int, decay: float, /) -> None:
    """For [steps, lanes], last step first: `sums[t] += decay * sums[t + 1]` unless `stops[t]`."""

def seatless_token(random_bits: int, /) -> int:
    """A token that names no seat, and so was never alive."""

def token_seat(token: int, /) -> int: ...
def pulse() -> None:
    """Sets the word that shows that this process calls the library, as a `Seats` method does."""

def pulse_into(words: NDArray[np.int32], /) -> None:
    """Makes the first of these that word, for the rest of the process."""

def load_lz4(library: bytes, /) -> None: ...
def store_heads_bytes(budget_pages: int, /) -> int: ...
def channel_bytes(lanes: int, desks: int, /) -> int:
    """Of a channel's words, which its fields follow."""

def order_bytes(capacity: int, /) -> int: ...
def set_exit_status(status: int, /) -> None:
    """From an exit hook: the interpreter finishes as usual, and exits with the first one set."""

def set_main_thread(ident: int, /) -> None: ...
def safe_point() -> None:
    """Runs the signal handlers that a `Shielded` call has held back, if it `answers` them."""

def note_stored(rows: int, /) -> None:
    """Sets the count of the `Counted` call that this thread is in, as each write does."""

class Counted:
    """Calls `function`, and gives any error `stored`: the rows that its last write stored."""

    def __new__(cls, function: Callable[..., Any]) -> Self: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

class Shielded:
    """Calls `function` with signal handlers held back. If one raises after the function has
    returned, `undo` is called with the result and the tuple of arguments."""

    def __new__(
        cls,
        function: Callable[..., Any],
        answers: int,
        undo: Callable[[Any, Any], object] | None,
        /,
    ) -> Self: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

def plain_key(value: object, /) -> tuple[object, ...] | None:
    """Equal only for values that have the same types and contents. None unless those are numbers,
    text, ranges, lists, tuples and dicts, since others may change while they stay equal."""

def arrays_in(
    kind: type[_Kind], names: tuple[str, ...], values: dict[str, Any], /, *ids_and_odds: Any
) -> _Kind | None:
    """A batch's parts as `Arrays`, with its values flattened. None if it has other keys."""

def by_name(names: dict[str, Any], items: Iterable[Any], /) -> dict[str, Any]:
    """A dict with these keys, of as many of the items as that takes."""

def in_batch_memory(function: Callable[..., _Result], /, *arguments: Any) -> _Result:
    """Calls it. The arrays that NumPy makes meanwhile are aligned, and large ones recycled."""

def fence() -> None: ...
def index_bytes(capacity: int, prioritized: bool, /) -> int:
    """The bytes of a ring's body that come before its rows."""

def bytes_of(tensor: object, /) -> _Array | None:
    """The memory of a plain, contiguous tensor on the CPU, for as long as it is not resized."""

def cast(to: _Array, source: _Array, /) -> int:
    """Converts, and returns how many numbers came before the first that does not fit."""

class Mapping:
    """A file's bytes, mapped until the last reference goes. Supports the buffer protocol."""

    def __new__(cls, fd: int, size: int, start: int = 0, /) -> Self: ...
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
        """`warn_if_unlinked` calls it, as does one in every few thousand writes and samples."""
    def warn_if_unlinked(self) -> None: ...
    def disown(self) -> None: ...
    def seed(self, seed: int, /) -> None: ...
    def random(self) -> int: ...
    def fractions(self, n: int, /) -> NDArray[np.float64]:
        """Random numbers from 0 to 1."""
    def token(self, serial: int, /) -> int: ...
    def is_alive(self, token: int, /) -> bool: ...
    def counters(self, ask_who_lives: bool, /) -> _Int64:
        """`_shm.seats.Seat`'s fields for each seat ever used, flat. Needs no seat."""
    def threads(self, only_adders: bool, /) -> set[int]:
        """The native ids of the living threads that have used this handle, or added through it."""
    def forget_users(self) -> None: ...
    def count(self, added: int, sampled: int, /) -> None: ...
    def set_shut_down(self, flag: bool, /) -> None: ...
    def outlast_shutdown(self) -> None:
        """From now on, a shutdown does not stop this handle's writes and waits."""
    def is_shut_down(self) -> bool: ...
    def has_incoming(self) -> bool:
        """Whether rows may yet come from another node, even after a shutdown."""
    def require_adding(self) -> None: ...
    def refuses_rows(self) -> bool: ...
    def refuse_rows(self, refuses: bool, /) -> None:
        """While it does, in any process, a write of new rows raises `ValueError`."""
    def is_copy(self) -> bool:
        """Whether it was loaded from a file, and nothing has changed since."""
    def become_keeper(self) -> bool:
        """From now on our death orphans the segment. Returns whether it was orphaned."""
    def orphan(self) -> None: ...
    def is_orphaned(self) -> bool:
        """Whether a keeper has died, and none has come since. Needs no seat."""
    def has_keeper(self) -> bool:
        """Whether one is alive. Needs no seat."""
    def next_stream(self, seed: int, /) -> int:
        """How many times any process has asked with this seed, or one that shares its counter."""
    def require_open(self) -> None: ...
    def require_writable(self) -> None: ...
    def arm_bell(self) -> int: ...
    def await_bell(self, armed: int, seconds: float, /) -> None: ...
    def note_wait(self, nanoseconds: int, /) -> None: ...
    def count_wait(self, as_learner: bool, nanoseconds: int, /) -> None:
        """For `metrics`. It does nothing once the handle is closed."""
    def imported(self, more: int = 0, /) -> int:
        """The rows that have come from files, after adding `more`."""
    def load(self, offset: int, /) -> int: ...
    def compare_swap(self, offset: int, expected: int, value: int, /) -> bool:
        """On a word of the segment. Wakes sleepers."""

class Form:
    """How arguments become columns, each (offset, stored dtype, shape, frames[, keeping, lz4])."""

    def __new__(
        cls,
        names: tuple[str, ...],
        structures: tuple[Any, ...],
        columns: tuple[tuple[Any, ...], ...],
        whole_stacks: bool = False,
        /,
    ) -> Self: ...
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
    """How a window becomes outputs: see `Output` and `Walk` in _ring/plan.py."""

    def __new__(
        cls,
        outputs: tuple[tuple[Any, ...], ...],
        variables: tuple[tuple[int, int, _DType, _DType, tuple[int, ...]], ...],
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
        n_step: int,
        repeats_edges: bool,
        only_if_terminated: bool,
        /,
    ) -> Self: ...
    def allocate(self, kind: type[_Kind], n: int, /) -> _Kind:
        """With every id -1: still to fill."""
    def allocate_tensors(self, kind: type[_Kind], n: int, /) -> _Kind | None:
        """The same as CPU tensors; or None for a large or empty batch, or an older torch."""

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
        # The references' offset, count, and budgeted count; where; the budget's pages, and size.
        stores: tuple[int, ...] | None,
    ) -> Self: ...
    def wait_with(self, waiter: Callable[[Any, Any, int], None], /) -> None:
        """A write that cannot go on calls this, with its `timeout`: see `Room.wait`."""
    def write(
        self,
        form: Form,
        values: tuple[Any, ...],
        named: _Mapping[str, Any],
        batched: bool,
        imported: bool,
        leaf_values: _UInt32 | None,
        links: _Links | None,
        timeout: object,
        /,
    ) -> Any:
        """The ids, or the one id. Like the next two, None if Python must convert or refuse."""
    def step(
        self,
        form: Form,
        obs_form: Form,
        mode: int,  # its place in `_values.autoreset.MODES`
        chains: _Int64,
        env_ids: _Int64,
        values: tuple[Any, ...],
        named: _Mapping[str, Any],
        leaf_values: _UInt32 | None,
        finals: object,  # an array of objects: each environment's last observation, where one ended
        timeout: object,
        /,
    ) -> _Int64 | None: ...
    def open_episodes(
        self,
        form: Form,
        chains: _Int64,
        env_ids: _Int64,
        obs: Any,
        batched: bool,
        timeout: object,
        /,
    ) -> bool | None: ...
    def add_episode(
        self,
        form: Form,
        obs_form: Form,
        chains: _Int64,
        first_obs: Any,
        values: tuple[Any, ...],
        named: _Mapping[str, Any],
        leaf_values: _UInt32 | None,
        timeout: object,
        /,
    ) -> _Int64 | None: ...
    def update(
        self,
        form: Form,
        values: tuple[Any, ...],
        named: _Mapping[str, Any],
        ids: _Int64,
        openings_too: bool,
        insists: bool,
        timeout: object,
        /,
    ) -> int | None:
        """The rows that changed; it overwrites `ids`. It gives None and changes nothing if
        the values are unusual, or if a row is taken and it does not insist."""
    def require_room(
        self, form: Form, values: tuple[Any, ...], named: _Mapping[str, Any], /
    ) -> None:
        """Raises if one of these rows could never fit. It may grow a store, and writes nothing."""
    def map_store(self, size: int, /) -> int:
        """How many of so many bytes of the store that grows this process has mapped now."""
    def grow(self, size: int, /) -> None:
        """The store that grows has so many bytes now, which the caller has allocated."""
    def make_do(self, grows: bool, seconds: float, row_bytes: int, /) -> None:
        """For so long, writes that find this store full evict rows, or wait, without asking."""
    def store_totals(self) -> tuple[int, int, int]:
        """The bytes of the store that grows; those unused in both; the rows evicted early."""
    def sample(
        self,
        plan: Plan,
        arrays: _Arrays,
        anew: bool,
        beta: float,
        replace: bool,
        gaps: tuple[int, int] | None,
        among: tuple[int, int] | None,
        /,
    ) -> tuple[bool, int, int, _Int64] | None:
        """None once the batch is full and has its weights. Else see the end of `struct request`.

        Like `read` and `copy`, it raises `BufferError` for arrays that it cannot fill as they are.
        """
    def read(
        self,
        plan: Plan,
        arrays: _Arrays,
        ids: _Int64,
        any_lap: bool,
        gaps: tuple[int, int] | None,
        /,
    ) -> bool | None:
        """None once every window is read. Else whether one failed only for being rewritten."""
    def fetch(self, plan: Plan, arrays: _Arrays, fetched: list[Any], /) -> bool:
        """After a read: puts each variable output's values and offsets in the list.

        False if some had gone. Those positions then have no id, and the list is for the next try.
        """
    def drawable_ids(self, plan: Plan, gap: int, /) -> _Int64:
        """Of the rows that have the plan's steps ahead, and `gap` more. See index/drawable.h."""
    def episode_table(self, ids: _Int64, marked: _Int64, rewards: tuple[int, int], /) -> bytes:
        """A `struct table_row` for each episode of these steps. See index/table.h."""
    def rows_scanned(self) -> int:
        """By this handle's last resorts so far."""
    def is_full(self) -> bool:
        """As full as it can get, which for episodes or compressed fields is below the capacity."""
    def starve(self) -> None:
        """Has the rate limiter let writers through until the next row is sampled."""
    def size(self) -> int:
        """Also recovers processes that died in the middle of something."""
    def readable_steps(self, size: int, stack: int, /) -> int:
        """`size`, less the steps that lack a frame before them. Needs no seat."""
    def readable_ids(self, stack: int, /) -> _Int64:
        """Of those steps, or of all plain rows, in the order of their slots from the oldest."""
    def note_gap(self) -> None:
        """Says that rows have been written whose earlier frames are missing."""
    def glance(self) -> int:
        """The size, without a seat and without changing anything."""
    def span(self) -> tuple[int, int, int, int]:
        """The first and end of ids that cover every slot in use; `gaps_end`; `evicted`."""
    def occupants(self, ids: _Int64, /) -> _Int64:
        """The id now in the slot of each of these; -1 for none, -2 if it is being written,
        and -3 if that very row was removed."""
    def stamps(self, ids: _Int64, /) -> _Int64:
        """0 for a row that is not stored."""
    def stored_bytes(self, field: int, references: _Int64, /) -> int:
        """In its store, of the values with these references, two words each, that are there."""
    def leaf_values(self, ids: _Int64, /) -> _UInt32: ...
    def set_probabilities(self, arrays: _Arrays, /) -> None:
        """For rows that were read by id: each one's share of `total_mass`."""
    def total_mass(self) -> float:
        """Of all stored rows. In a uniform ring, their number."""
    def newest(self, n: int, /) -> tuple[int, int]:
        """The least id of the n newest rows that count, and how many they are; zeros for all."""
    def encode_priorities(self, priorities: NDArray[np.float64], /) -> _UInt32 | int:
        """Leaf values, or the index of the first priority that is refused."""
    def update_priorities(self, ids: Any, priorities: Any, /) -> Any:
        """How many were applied; None, with none applied, if they need converting or refusing."""
    def set_leaf_values(self, ids: _Int64, values: _UInt32, /) -> int:
        """The same for encoded priorities. It allocates nothing."""
    def clear(self) -> None: ...
    def seek(self, id: int, /) -> None:
        """Moves the cursor on, in a ring that nobody else can attach yet."""
    def mark_removed(self, ids: _Int64, /) -> None:
        """In such a ring too. The writes that follow pass over these ids."""
    def evict(self, id: int, /) -> bool: ...
    def episode_rows(self, ids: _Int64, stack: int, openings_too: bool, /) -> _Int64:
        """All that `remove` needs for these steps' episodes. See ring/remove.h."""
    def remove(self, ids: _Int64, insists: bool, /) -> tuple[int, bool]:
        """The rows or steps that went, and whether any are left: in `ids`, among -1s.
        It changes nothing if a row is taken and it does not insist."""
    def removals(self) -> int:
        """A number that rises after each."""
    def ask_for_a_pause(self) -> None:
        """Each handle's next `update` first sleeps for a moment."""
    def expect_new_rewards(self) -> None:
        """Before an update of rewards: selections then no longer rely on the returns they know."""
    def default_leaf_value(self) -> int: ...
    def limiter(self) -> tuple[float, int, float] | None:
        """`RateLimiter`'s arguments, as they are now. Needs no seat."""
    def collected(self) -> int: ...
    def totals(self) -> tuple[int, ...]:
        """`_summary.metrics.Totals`."""
    def count_sampled(self, rows: int, filled: tuple[Any, ...], /) -> None:
        """So many rows, each as old as those in `filled` are on average."""
    def backlog(self) -> float:
        """The samples that the limiter holds to be due."""
    def start_limiter(self, backlog: float, limiter: tuple[Any, ...] = ..., /) -> bool:
        """Counts on from `backlog`, with this limiter or the current. False: try again."""
    def may_add(self, n: int, /) -> bool: ...
    def has_min_size(self) -> bool: ...
    def may_sample(self, n: int, /) -> bool: ...
    def hold(self, n: int, spread: bool, /) -> tuple[int, int] | _Int64 | None:
        """The first of n slots that it holds, and their spacing. Or spread slots, to be copied."""
    def release(self, first: int, step: int, n: int, /) -> None: ...
    def begin_deferring(self) -> None: ...
    def end_chains(self, chains: _Int64, deferring: bool, /) -> None: ...
    def use_gate(self, offset: int, /) -> None:
        """Makes it an outbox, whose `struct gate` lies there. See ring/outbox.h."""
    def give_up_ids(self, start: int, end: int, /) -> None:
        """From `start` on, as long as each has no row and is not being written."""
    def pack(self, start: int, end: int, most_bytes: int, /) -> tuple[int, int, _Array]:
        """The id that it got to, the number of rows, and their bytes followed by their values'."""
    def unpack(
        self,
        rows: _Array,
        values: _Array,
        leaf_values: _UInt32 | None,
        links: _Links | None,
        claimed: _Int64,
        ids: _Int64,
        timeout: object,
        /,
    ) -> None:
        """Stores such rows, whatever a rate limiter says. Each one's id is put in `claimed` before
        its commit, but not by a queue, and in `ids` once it has been counted."""
    def check(self) -> tuple[str, int] | None: ...

class Queue(Ring):
    """Of a ring's methods, only the writes and those that count or check apply."""

    def keep_first_ids(self) -> None:
        """Says that the segment has room for those of rows that are put back."""
    def offer(self, start: int, most: int, least: int, /) -> Offer | None:
        """Up to `most` rows from that place in the order on, or from the first if that is later."""
    def first(self) -> int:
        """The place in the order of the oldest row."""
    def dropped(self) -> int: ...
    def is_short(self) -> bool:
        """Whether a producer is waiting for room in a store."""
    def note_hunger(self) -> None:
        """A consumer waits for more rows, so no producer should hold back for another."""
    def can_spare(self, slots: int, /) -> bool:
        """Whether so many more may be held for long: half stay, and no store has ever run out."""

class Selector:
    """A selection's index of one ring. See select/follow.h."""

    def __new__(
        cls,
        ring: Ring,
        /,
        asks: bool,
        weight: float,
        balance: int,
        half_life: float,
        rewards: tuple[int, int],
    ) -> Selector: ...
    def go_on(self, begins: bool, most: int, /) -> _Int64 | None:
        """The ids to judge now, which may be none; or None once it has caught up."""
    def accept(self, verdicts: NDArray[np.float32], keys: _Int64 | None, /) -> None: ...
    def put_off_changed(self) -> bool:
        """In place of `accept`. Says whether any of those rows had changed."""
    def forget_verdicts(self) -> None: ...
    def follow_priorities(self) -> None:
        """From now on, a row with a new priority is judged again."""
    def outcomes(self, ids: _Int64, /) -> tuple[_Int64, NDArray[np.float64]] | None:
        """The lengths and returns of these steps' episodes. The first call gives None, and starts
        the index again so as to ask only about finished episodes."""
    def count(self, plan: Plan, gap: int, /) -> int: ...
    def ids(self, plan: Plan, gap: int, /) -> _Int64:
        """In no order."""
    def mass(self, plan: Plan, gap: int, /) -> float: ...
    def draw(
        self,
        plan: Plan,
        arrays: _Arrays,
        anew: bool,
        beta: float,
        replace: bool,
        gaps: tuple[int, int] | None,
        corrections: NDArray[np.float64],
        batch_size: int,
        /,
    ) -> tuple[bool, bool] | None:
        """As `Ring.sample`. If it falls short: whether another try may do better, and `anew` if
        the arrays are untouched."""

class Offer:
    """Rows that are still in their queue. Each method that gives False has lost to a rival."""

    start: int  # of their places in the order
    end: int
    size: int  # how many of them it delivers
    def choose(self, places: _Int64, passed: int, /) -> None:
        """Narrows it to its first `passed` rows, and delivers only these among them."""
    def copy(self, plan: Plan, arrays: _Arrays, fetched: list[Any], is_out: bool, /) -> bool: ...
    def place(self) -> tuple[int, _Int64] | None:
        """If the rows are neighbours: their first slot, and their ids."""
    def reserve(self) -> bool:
        """Removes the rows for now, so that no rival gets them."""
    def is_reserved(self) -> bool: ...
    def accept(self) -> bool:
        """Removes the rows for good."""
    def accept_in_place(self) -> bool:
        """The same, and holds their slots until `close`."""
    def drop_others(self) -> None:
        """For an offer of all the rows: removes those that were not chosen, if it can."""
    def close(self) -> None:
        """Puts back rows that are only reserved, or lets go of a view's. So does its collection."""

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

class Channel(Seats):
    """`notes` are a server's SERVER_WORDS: its desk, and then zeros at first."""

    def __new__(
        cls,
        mapping: Mapping,
        lock_fd: int,
        probe_fd: int,
        body_at: int,
        lanes: int,
        desks: int,
        inputs: Form,
        outputs: Form,
        /,
    ) -> Self: ...
    def ask(self, lanes: _Int64, positional: Any, named: Any, batched: bool, /) -> bool:
        """In place of any earlier call. False, with nothing changed, if a value is unusual."""
    def withdraw(self, lanes: _Int64, /) -> None: ...
    def collect(self, lanes: _Int64, batched: bool, seconds: float, /) -> list[Any] | None:
        """The outputs, if all come within that time."""
    def take(
        self, notes: _Int64, lanes: _Int64, calls: _Int64, gathering: float, seconds: float, /
    ) -> list[Any] | None:
        """The inputs of a batch, whose lanes and calls it puts first in those arrays."""
    def reply(
        self, notes: _Int64, lanes: _Int64, calls: _Int64, positional: Any, named: Any, /
    ) -> bool:
        """False, with nothing changed, if a value is unusual."""
    def offer(self, notes: _Int64, /) -> None:
        """Lets other servers take this one's batch over at once."""
    def glance(self) -> int:
        """The lanes that await an answer."""

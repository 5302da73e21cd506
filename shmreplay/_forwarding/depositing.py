"""`Depositor`: stores a stand-in's rows and notes in the buffer, each exactly once.

Before each write it enters the rows in the ledger, and the core adds each one's id before its
commit. If the process dies, its successor sees in the ring how many were committed. Every other
step can be repeated.

The chains have tokens of a seat of the owner's, so that no episode seems to end meanwhile.
"""

import contextlib
from typing import Any

import numpy as np

from .. import _core
from .._ring.ring import BEING_WRITTEN, REMOVED, RingHandle
from .._ring.steps import DROPPING, INDEX, TAIL, new_chains
from .._ring.write import Links
from .._shm.waiting import FOREVER, Deadline, wait
from .._trajectory.buffer import TrajectoryBuffer
from .._values.types import Array, Ids
from .layout import REOPENED, UNDER_WAY, Kind, sent_row
from .ledger import MOST_WRITERS, InboxLedger

_SERIALS = (1 << _core.SERIAL_BITS) - 1
_NO_CHAINS = np.empty(0, np.int64)
_FORGOTTEN = (
    "some deferred steps left their node's stand-in before they had a priority, and got the "
    "default; give priorities sooner, or raise stand_in_bytes"
)
_IN_THE_LOG = (
    "another node discarded an episode just as a log was begun; it has left the buffer, but the "
    "log may have some of its steps"
)


class Depositor:
    def __init__(self, handle: RingHandle, ledger: InboxLedger, first_token: int) -> None:
        self._handle, self._ring, self._core = handle, handle._ring, handle._core
        self._ledger, self._first_token = ledger, first_token
        layout = self._layout = handle._layout
        steps = {"writer": ("int64", _core.WRITER_AT), "index": ("uint32", _core.INDEX_AT)}
        self.head = sent_row(layout, **(steps if layout.has_episodes else {}))
        self.warning = ""  # the latest
        writers = ledger["writers"][: ledger["chains_used"]].tolist()
        self._chains = {writer: chain for chain, writer in enumerate(writers) if writer}
        self._free = [chain for chain, writer in enumerate(writers) if not writer]
        if ledger["call_rows"]:
            self._settle(self._recover())

    def seats(self) -> list[int]:
        """Of the stand-in, a token for each whose writers have chains here."""
        return list({writer & ~_SERIALS for writer in self._chains})

    def store(self, rows: Array, values: Array, end: int, deadline: Deadline) -> None:
        """As many as find room in time. `end` is the stand-in's next id after them all."""
        ledger, heads, links = self._ledger, rows.view(self.head), None
        n = len(heads)
        source, chain, index = (ledger[name][:n] for name in ("source", "chain", "index"))
        claimed, ids = ledger["claimed"][:n], ledger["id"][:n]
        source[:], claimed[:], ids[:] = heads["id"], -1, -1
        if self._layout.has_episodes:
            chain[:] = self._chains_of(heads["writer"])
            index[:] = heads["index"]
            index[heads["is_counted"] == 0] = -1
            ledger["tail"][:n] = ledger["chains"][chain, TAIL]
            links = Links(ledger["chains"], chain, index)
        leaf_values = None if self._layout.alpha is None else self._leaf_values(heads, chain)
        ledger["call_end"], ledger["call_arrived"] = end, int(ledger["arrived"])
        ledger["call_rows"] = n
        with contextlib.suppress(TimeoutError):
            self._core.unpack(rows, values, leaf_values, links, claimed, ids, deadline)
        self._settle(int(np.count_nonzero(ids >= 0)))

    def _chains_of(self, writers: Ids) -> Ids:
        distinct, places = np.unique(writers, return_inverse=True)
        chains: Ids = np.array([self._chain_of(writer) for writer in distinct.tolist()])[places]
        return chains

    def _chain_of(self, writer: int) -> int:
        if (chain := self._chains.get(writer)) is None:
            ledger = self._ledger
            chain = self._free.pop() if self._free else int(ledger["chains_used"])
            if chain == MOST_WRITERS:
                raise ValueError(f"a node may write at most {MOST_WRITERS:,} episodes at once")
            ledger["chains_used"] = max(chain + 1, int(ledger["chains_used"]))
            ledger["chains"][chain] = new_chains([self._first_token + chain])[0]
            ledger["defers"][chain], ledger["writers"][chain] = False, writer
            self._chains[writer] = chain
        return chain

    def _leaf_values(self, heads: Array, chains: Ids) -> Array:
        """A default is the buffer's own, which follows the largest priority that it has seen."""
        values = heads["leaf_value"].copy()
        if self._layout.has_episodes:
            self._ledger["defers"][chains[(values == 0) & (heads["is_counted"] != 0)]] = True
        values[(values > 0) & (values < _core.GIVEN)] = self._core.default_leaf_value()
        return values

    def _settle(self, stored: int) -> None:
        """Ends the call in progress, which has stored so many of its rows."""
        ledger = self._ledger
        if self._layout.alpha is not None:
            self._remember(ledger["source"][:stored], ledger["id"][:stored])
        steps = int(np.count_nonzero(ledger["index"][:stored] >= 0))
        is_whole = stored == ledger["call_rows"]
        ledger["arrived"] = int(ledger["call_arrived"]) + steps
        ledger["next_row"] = int(ledger["call_end"] if is_whole else ledger["source"][stored])
        ledger["call_rows"] = 0

    def _remember(self, sources: Ids, ids: Ids) -> None:
        """A deferred step that has to be forgotten could never get its priority."""
        ledger = self._ledger
        places = sources % len(ledger["sources"])
        if self._layout.has_episodes:
            is_due = ledger["is_deferred"][places] & (ledger["sources"][places] != sources)
            if len(old := ledger["ids"][places[is_due]]):
                old = old[self._core.leaf_values(old) == 0]
                old = old[self._core.occupants(old) == old]
                default = np.full(len(old), self._core.default_leaf_value(), np.uint32)
                if self._core.set_leaf_values(old, default):
                    self.warning = _FORGOTTEN
            ledger["is_deferred"][places] = False
        ledger["ids"][places], ledger["sources"][places] = ids, sources
        if self._layout.has_episodes:
            chains, is_step = ledger["chain"][: len(ids)], ledger["index"][: len(ids)] >= 0
            ledger["is_deferred"][places] = ledger["defers"][chains] & is_step

    def _recover(self) -> int:
        """Returns how many rows of the call in progress were committed, in their order.

        One whose slot has been used again since might as well have been.
        """
        ledger, core, n = self._ledger, self._core, int(self._ledger["call_rows"])
        claimed = (claimed := ledger["claimed"][:n])[claimed >= 0]

        def is_recovered() -> bool:
            core.join()
            is_taken = core.occupants(claimed) == BEING_WRITTEN
            return not (is_taken & (claimed >= self._ring.span().first)).any()

        wait(core, is_recovered, FOREVER, "the rows of a process that has died")
        occupants, span = core.occupants(claimed), self._ring.span()
        is_gone = claimed < max(span.first, span.evicted)
        was_committed = (occupants == claimed) | (occupants == REMOVED) | is_gone
        counted = int(np.count_nonzero(ledger["id"][:n] >= 0))
        stored = counted + int(np.argmin(np.append(was_committed[counted:], False)))
        if self._layout.has_episodes and stored < len(claimed):
            self._go_back_before(stored)
        ledger["id"][:stored] = claimed[:stored]
        core.count(int(np.count_nonzero(ledger["index"][counted:stored] >= 0)), 0)
        return stored

    def _go_back_before(self, row: int) -> None:
        """Its chain may have moved on to this row, and have taken a notice of removal for it."""
        ledger = self._ledger
        state = ledger["chains"][chain := ledger["chain"][row]]
        earlier = ledger["claimed"][:row][ledger["chain"][:row] == chain]
        if state[TAIL] == ledger["claimed"][row]:
            state[INDEX] = ledger["index"][row]
            state[TAIL] = earlier[-1] if len(earlier) else ledger["tail"][row]
        if state[INDEX] >= 0 and self._ring.were_removed(state[TAIL : TAIL + 1])[0]:
            state[DROPPING] = True

    def apply(self, notes: Any) -> None:
        """Notes whose rows are stored, and of whose writers no later row is."""
        ledger, is_priority = self._ledger, notes["kind"] == Kind.PRIORITY
        if is_priority.any():
            sources, values = notes["subject"][is_priority], notes["value"][is_priority]
            is_known = ledger["sources"][places := sources % len(ledger["sources"])] == sources
            self._core.set_leaf_values(ledger["ids"][places[is_known]], values[is_known])
            ledger["is_deferred"][places[is_known]] = False
        for kind, writer, value in notes[["kind", "subject", "value"]][~is_priority].tolist():
            if kind == Kind.DEATH:
                self.end([each for each in self._chains if each & ~_SERIALS == writer])
            elif writer in self._chains and kind == Kind.END:
                self.end([writer])
            elif writer in self._chains:
                self._discard(np.array([self._chains[writer]]), value)

    def _discard(self, chain: Ids, which: int) -> None:
        assert isinstance(self._handle, TrajectoryBuffer)
        under_way, ended = (chain, _NO_CHAINS) if which == UNDER_WAY else (_NO_CHAINS, chain)
        state = self._ledger["chains"][: self._ledger["chains_used"]]
        self._handle._rows.discard(state, under_way, ended, which == REOPENED, None)
        if self._ring.is_recorded():
            self.warning = _IN_THE_LOG

    def end(self, writers: list[int] | None = None) -> None:
        """Their open episodes as truncated, with their deferred steps released. None is all."""
        ledger = self._ledger
        for writer in list(self._chains) if writers is None else writers:
            chain = self._chains.pop(writer)
            if defers := bool(ledger["defers"][chain]):
                self._core.begin_deferring()
            self._core.end_chains(ledger["chains"][chain], defers)
            ledger["writers"][chain] = 0
            self._free.append(chain)

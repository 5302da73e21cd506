"""`SharedWeights`: the newest version of a model, for any process to pull.

The body has a `current` word (version and slot), then for each of three slots an `owner` token and
a `stamp`, then the slots' bytes. A publisher takes a slot that is not current, voids its stamp,
fills it, stamps it, and swaps `current`. Dying before that swap leaves the version before, and a
slot that the next publisher takes over. A reader's copy is good if the stamp outlasted it.
"""

from typing import Any, Self, cast

from .._errors import FormatError
from .._shm.handle import Handle
from .._shm.interrupts import interrupted_safely, opens, safe_point
from .._shm.waiting import Deadline, wait
from .._values.tensors import as_bytes
from .._values.types import Array, Model
from .layout import SLOTS, WORDS_BYTES, WeightsLayout
from .models import ModelState, nested_arrays

_OWNERS, _STAMPS = 8, 8 + 8 * SLOTS


class SharedWeights(Handle):
    """A model's weights in named shared memory.

    A model is a torch module, or a nested dict of modules, arrays, tensors and numbers.
    """

    _parsers = {"SharedWeights": WeightsLayout.parse}  # noqa: RUF012

    @classmethod
    @opens
    def create(
        cls, model: Model, *, name: str | None = None, persist: bool = False, exist_ok: bool = False
    ) -> Self:
        """Share `model`'s weights as version 1.

        With `exist_ok`, weights that already exist are attached to, and left as they are.
        """
        layout = ModelState(model).layout()
        with cls._creating(layout, name=name, persist=persist, exist_ok=exist_ok) as self:
            if not self._segment.ready:
                self.publish(model)
            return self

    def _open(self) -> None:
        self._core = self._segment.core
        self._layout = cast(WeightsLayout, self._segment.blueprint)
        self._current = self._segment.header.body_at
        self._pulled = self._received = (0, 0)  # by `pull`, and by `read` too: forks, version

    @property
    def version(self) -> int:
        """How many times weights have been published, counting `create`."""
        return self._core.load(self._current) // SLOTS

    @property
    def pulled_version(self) -> int:
        """The version that this handle last got from `pull` or `read`, in this process; or 0."""
        forks, version = self._received
        return version if forks == self._segment.attachment.forks else 0

    @interrupted_safely
    def publish(self, model: Model, *, timeout: float | None = None) -> int:
        """Make `model`'s weights the current ones, and return their version.

        It waits only while two other publishers are both in the middle of this call.
        """
        deadline, core, slot = Deadline(timeout), self._core, -1
        (state := ModelState(model)).require(self._layout)
        sources = {key: as_bytes(value) for key, value in state.arrays.items()}
        token = core.token(0)

        def take_a_slot() -> bool:
            nonlocal slot
            slot = self._take_slot(token)
            return slot >= 0

        try:
            core.require_writable()
            if not take_a_slot():
                wait(core, take_a_slot, deadline, "other publishers to finish")
            self._stamp(slot, 0)
            data = self._data(slot)
            for key, place in self._layout.places.items():
                data[place] = sources[key]
            while True:
                current = core.load(self._current)
                version = current // SLOTS + 1
                self._stamp(slot, version)
                if core.compare_swap(self._current, current, version * SLOTS + slot):
                    core.count(1, 0)
                    return version
        finally:
            if slot >= 0:
                core.compare_swap(self._current + _OWNERS + 8 * slot, token, 0)

    def pull(self, model: Model) -> bool:
        """Load the current weights into `model`, in place, if this handle has not pulled them yet.

        Returns whether it did. The model never gets a mix of two versions. Its floats may be of
        other dtypes, and its plain numbers are replaced in their dicts.
        """
        forks = self._segment.attachment.forks
        if self._pulled == (forks, self.version):
            return False
        self._load_current(model, forks)
        return True

    @interrupted_safely
    def _load_current(self, model: Model, forks: int) -> None:
        (state := ModelState(model, loaded=True)).require(self._layout)
        version, data = self._copy_current()
        state.load(self._layout, data)
        self._pulled = self._received = (forks, version)

    @interrupted_safely
    def read(self) -> dict[str, Any]:
        """The current weights as new NumPy arrays, nested as the model was: what JAX needs.

        A module's come as its state dict, and bfloat16 as float32.
        """
        version, data = self._copy_current()
        self._received = (self._segment.attachment.forks, version)
        return nested_arrays(self._layout, data)

    def _copy_current(self) -> tuple[int, Array]:
        while True:
            version, slot = divmod(self._core.load(self._current), SLOTS)
            data = self._data(slot).copy()
            if self._core.load(self._current + _STAMPS + 8 * slot) == version:
                self._core.count(0, 1)
                return version, data
            if self._core.load(self._current) == version * SLOTS + slot:
                raise FormatError(
                    f"weights {self.name!r} are damaged: the current slot has no stamp"
                )
            safe_point()

    def _take_slot(self, token: int) -> int:
        """The slot that was current longest ago comes first, to give readers the most time."""
        core = self._core
        current = core.load(self._current) % SLOTS
        for slot in ((current + 1) % SLOTS, (current + 2) % SLOTS):
            word = self._current + _OWNERS + 8 * slot
            owner = core.load(word)
            if (owner and core.is_alive(owner)) or not core.compare_swap(word, owner, token):
                continue
            if core.load(self._current) % SLOTS != slot:  # only its owner can make it current
                return slot
            core.compare_swap(word, token, 0)
        return -1

    def _stamp(self, slot: int, version: int) -> None:
        word = self._current + _STAMPS + 8 * slot
        self._core.compare_swap(word, self._core.load(word), version)

    def _data(self, slot: int) -> Array:
        start = WORDS_BYTES + slot * self._layout.slot_bytes
        return self._segment.body()[start : start + self._layout.slot_bytes]

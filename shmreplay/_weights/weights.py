"""`SharedWeights`: the newest version of a model, for any process to pull."""

import functools
from collections.abc import Iterator
from typing import Any, Self, cast

import numpy as np

from .._arguments import flag, integer
from .._shm.creating import Lifetime
from .._shm.handle import Handle
from .._shm.interrupts import interrupted_safely, opens
from .._shm.slots import Slots, glance_at_version
from .._shm.waiting import FOREVER, Deadline, wait
from .._values.types import Array, DType, Model
from .layout import WeightsLayout
from .matching import layout_of, require_match
from .models import ModelState
from .pulled import Pulled
from .transfer import fill, load, nested_arrays


class SharedWeights(Handle):
    """A model's weights in named shared memory.

    A model is a torch module, or nested dicts, lists and tuples of modules, arrays and numbers.
    Tied tensors are stored once. Wrappers, such as DDP and `torch.compile`, do not count in names.
    """

    _parsers = {"SharedWeights": WeightsLayout.parse}  # noqa: RUF012

    @classmethod
    @opens
    def create(
        cls,
        model: Model,
        *,
        store_as: DType | None = None,
        version: int = 1,
        name: str | None = None,
        persist: bool = False,
        exist_ok: bool = False,
    ) -> Self:
        """Share `model`'s weights as `version`. A resumed run passes the version that it saved.

        `store_as`, such as "bfloat16", narrows arrays of floats as they are published. With
        `exist_ok`, weights that already exist are attached to, and left as they are unless their
        version is lower.
        """
        layout = layout_of(ModelState(model), store_as)
        version = integer("version", version, 1, 2**60)
        with cls._creating(layout, Lifetime(name, persist, exist_ok)) as self:
            if self.version < version:
                self._publish(model, FOREVER, least=version)
            return self

    def _open(self) -> None:
        self._core = self._segment.core
        self._layout = cast(WeightsLayout, self._segment.blueprint)
        self._slots = Slots(self._segment, self._segment.header.body_at, self._layout.slot_bytes)
        self._pulled, self._received = Pulled(), (0, 0)  # by `pull` or `read`: forks, version

    @property
    def version(self) -> int:
        """The version of `create`, and one more for each `publish`."""
        return self._slots.version()

    def _fill(self) -> str:
        return f"version {glance_at_version(self._segment)}"

    @property
    def pulled_version(self) -> int:
        """The version that this handle last got from `pull` or `read`, in this process; or 0."""
        forks, version = self._received
        return version if forks == self._segment.attachment.forks else 0

    @interrupted_safely
    def publish(self, model: Model, *, timeout: float | None = None) -> int:
        """Make `model`'s weights the current ones, and return their version.

        It may wait only while another publisher is in the middle of this call.
        """
        return self._publish(model, Deadline(timeout))

    def _publish(self, model: Model, deadline: Deadline, least: int = 1) -> int:
        require_match(state := ModelState(model), self._layout)
        self._core.require_writable()
        version = self._slots.publish(functools.partial(fill, state, self._layout), deadline, least)
        self._core.count(1, 0)
        return version

    def pull(self, model: Model, *, strict: bool = True) -> bool:
        """Copy the current weights straight into `model`, unless this handle has put them there.

        Returns whether it did, and never with a mix of two versions in the model. Its floats may be
        of other dtypes, and its plain numbers are replaced in their dicts. With `strict=False`,
        it may have arrays that were not published, and a dict takes only the keys that it has. A
        module must still have a place for every array that was published for it.
        """
        forks = self._segment.attachment.forks
        if self._pulled.has(model, (forks, self._slots.version())):
            return False
        self._load_current(model, forks, flag("strict", strict))
        return True

    @interrupted_safely
    def _load_current(self, model: Model, forks: int, strict: bool) -> None:
        """It has no safe point, since Ctrl-C there could leave a mix."""
        require_match(state := ModelState(model, loaded=True), self._layout, strict)
        objections: list[str] = []
        version = self._slots.read(functools.partial(load, state, self._layout, objections))
        if objections:
            raise ValueError(objections[0])
        state.finish_loading()
        self._core.count(0, 1)
        self._received = (forks, version)
        self._pulled.note(model, self._received)

    @interrupted_safely
    def read(self) -> Any:
        """The current weights as new NumPy arrays, nested as the model was: what JAX needs.

        A module's come as its state dict, and bfloat16 as float32.
        """
        version, private = self._private_copy()
        arrays = nested_arrays(self._layout, private)
        self._core.count(0, 1)
        self._received = (self._segment.attachment.forks, version)
        return arrays

    def _private_copy(self) -> tuple[int, Array]:
        """The current version, and its slot's bytes."""
        private = np.empty(self._layout.slot_bytes, np.uint8)

        def copy(data: Array) -> Iterator[int]:
            yield len(data)
            private[:] = data

        return self._slots.read(copy), private

    def wait(self, timeout: float | None = None) -> int:
        """Sleep until there is a version that this handle has not pulled or read, and return it."""
        deadline = Deadline(timeout)
        wait(self._core, lambda: self.version != self.pulled_version, deadline, "newer weights")
        return self.version

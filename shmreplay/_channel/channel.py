"""`InferenceChannel`: many collectors' observations to one policy, and its actions back."""

from collections.abc import Mapping
from typing import Any, Self, cast

from .. import _core
from .._arguments import integer, real
from .._shm.creating import Lifetime
from .._shm.handle import Handle
from .._shm.interrupts import opens
from .._shm.owners import Owners
from .._shm.waiting import Deadline
from .._values.field import FieldTree
from .._values.schema import Schema
from .._values.tensors import usable_device
from .._values.types import Device
from .client import Client
from .layout import ChannelLayout
from .server import Requests
from .tenancy import Tenancy


class InferenceChannel(Handle):
    """Lanes in named shared memory, in which clients ask and servers answer, many at once.

    An answer reaches only the call that asked, whichever processes are killed or stopped.
    """

    _parsers = {ChannelLayout.kind: ChannelLayout.parse}  # noqa: RUF012

    @classmethod
    @opens
    def create(
        cls,
        inputs: Mapping[str, FieldTree],
        outputs: Mapping[str, FieldTree],
        lanes: int,
        *,
        servers: int = 8,
        name: str | None = None,
        persist: bool = False,
        exist_ok: bool = False,
    ) -> Self:
        """Create a channel with a lane for each environment, and room for so many `servers`.

        `inputs` and `outputs` are fields or spaces of fixed shapes. The other options are
        `ReplayBuffer.create`'s.
        """
        layout = ChannelLayout(Schema(inputs), Schema(outputs), lanes, servers)
        with cls._creating(layout, Lifetime(name, persist, exist_ok)) as self:
            return self

    def _open(self) -> None:
        self._core = cast(_core.Channel, self._segment.core)
        self._layout = cast(ChannelLayout, self._segment.blueprint)
        self._clients = Owners(self._core, self._segment.header.body_at)
        self._servers = Owners(self._core, self._segment.header.body_at + 8 * self._layout.lanes)

    @property
    def lanes(self) -> int:
        """The number of lanes."""
        return self._layout.lanes

    @property
    def inputs(self) -> dict[str, Any]:
        """A `Field` for each name, nested as it was given."""
        return self._layout.inputs.tree()

    @property
    def outputs(self) -> dict[str, Any]:
        """A `Field` for each name, nested as it was given."""
        return self._layout.outputs.tree()

    @opens
    def client(self, lanes: int | None = None) -> Client:
        """Take so many free lanes, whose values have a first axis of that length.

        With no number it takes one lane, whose values have no such axis.
        """
        count = 1 if lanes is None else integer("lanes", lanes, 1)
        tenancy = Tenancy(self._segment, self._clients, self.lanes, count)
        if not tenancy.is_held():
            raise ValueError(
                f"lanes: asked for {count:,}, and {len(tenancy.places):,} of {self.lanes:,} are "
                "free; close other clients, or give create() more lanes"
            )
        with tenancy.released_on_error():
            return Client(self, tenancy, lanes is not None)

    @opens
    def requests(
        self,
        max_size: int | None = None,
        wait: float = 0.002,
        *,
        device: Device | None = None,
        timeout: float | None = None,
    ) -> Requests:
        """Be a server: iterate over requests of up to `max_size` rows, and `reply` to each.

        One comes as soon as it is full or every living client is waiting, and otherwise `wait`
        seconds after its first row. What is left unanswered comes again, here or to another server.
        `timeout` is for each request.
        """
        size = self.lanes if max_size is None else min(integer("max_size", max_size, 1), self.lanes)
        options = real("wait", wait, 0, 3600), usable_device(device), Deadline(timeout).timeout
        tenancy = Tenancy(self._segment, self._servers, self._layout.servers, 1)
        if not tenancy.is_held():
            raise ValueError(
                f"the channel has its {self._layout.servers} servers; close one, or give create() "
                "more servers"
            )
        with tenancy.released_on_error():
            return Requests(self, tenancy, size, *options)

    def _fill(self) -> str:
        return f"{self._core.glance():,} / {self.lanes:,} lanes waiting"

    def stats(self) -> dict[str, int]:
        """Counts over all processes, past and present.

        `lanes`, `free_lanes`, `waiting` (lanes that await an answer), `servers`; `added` (rows that
        were sent), `sampled` (answered) and `recovered` (taken again); `processes`, `handles` and
        `nbytes`.
        """
        self._core.join()
        clients, servers = (
            sum(map(owners.is_living, map(owners.of, range(count))))
            for owners, count in (
                (self._clients, self.lanes),
                (self._servers, self._layout.servers),
            )
        )
        lanes = {"lanes": self.lanes, "free_lanes": self.lanes - clients}
        return {
            **lanes,
            "waiting": self._core.glance(),
            "servers": servers,
            **self._segment.totals(),
        }

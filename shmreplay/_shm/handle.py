"""What every shared object has: a name, a lifetime, and a way into other processes."""

import contextlib
import errno
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np

from .._arguments import file_path, integer, warn_of_suffix
from .._errors import ClosedError
from . import supervision
from .creating import Lifetime, create
from .header import RESUMED
from .interrupts import opens, safe_point, uninterrupted
from .linux import machine_identity
from .names import Name, Place, Route, sweep, way_to
from .segment import (
    ALIAS,
    EVERY_KIND,
    Alias,
    Blueprint,
    Parser,
    Segment,
    attach,
    blueprint_in,
    closed_on_error,
)

_OPTIONS = {
    *("alpha", "eps", "batch_size", "seed", "persist", "frame_stack"),
    *("beta", "gamma", "gae_lambda", "n_step", "device"),
}
# By a segment's identity and a seed: within one process, `attach` repeats that seed's first stream.
_attached_streams: dict[tuple[bytes, int], int] = {}
os.register_at_fork(after_in_child=_attached_streams.clear)
# In a worker on another node, by a segment's identity: the handle that its host has pickled for it.
stand_ins: dict[bytes, bytes] = {}


class Closing:
    """A `with` block closes it."""

    def close(self) -> None:
        raise NotImplementedError

    def _give_up(self) -> None:
        """Closes it for a caller who never got it."""
        self.close()

    @opens
    def __enter__(self) -> Self:
        return self

    @uninterrupted
    def __exit__(self, *exception: object) -> None:
        self.close()


class StaysInProcess(Closing):
    def __reduce__(self) -> Any:
        kind = type(self).__name__
        raise TypeError(f"a {kind} stays in its process; send the buffer, and make one there")


class Handle(Closing):
    """One process's hold on a segment. Subclasses give `_parsers`, and set up in `_open`."""

    _parsers: ClassVar[dict[str, Parser]]
    _segment: Segment
    _name: str

    def __init__(self, *arguments: object, **options: object) -> None:
        kind = type(self).__name__
        raise TypeError(f"use {kind}.create(...) or {kind}.attach(name)")

    def __init_subclass__(cls) -> None:
        EVERY_KIND.update(getattr(cls, "_parsers", {}))

    def _open(self) -> None:
        raise NotImplementedError

    @staticmethod
    def _upgrade(place: Place, force: bool) -> None:
        """Gives today's layout to a segment that cannot be used as it is."""

    @classmethod
    def _over(cls, segment: Segment, name: Name) -> Self:
        self = cls.__new__(cls)
        self._segment, self._name = segment, name.name
        segment.attachment.close_with(self)
        segment.core.watch((segment.attachment.name_holder or segment.attachment).warn_if_vanished)
        self._open()
        return self

    def _seed(self, seed: int, stream: int) -> None:
        """Ranks and restarts often share a seed, so each gets the next of its streams."""
        key = (stream, *RESUMED.read(self._segment.attachment.fd))
        sequence = np.random.SeedSequence(seed, spawn_key=key if any(key) else ())
        self._segment.core.seed(int(sequence.generate_state(1, np.uint64)[0]))

    @classmethod
    @contextlib.contextmanager
    def _creating(
        cls, blueprint: Blueprint | None, lifetime: Lifetime, seed: int | None = None
    ) -> Iterator[Self]:
        """Until the block ends nobody can attach, and an error in it leaves nothing behind.

        With a `path`, the name is only an alias of that file; with no blueprint, the file exists.
        """
        seed = _checked(seed)
        place = Name.automatic() if lifetime.name is None else way_to(Name.of(lifetime.name))
        file = None if lifetime.path is None else Place(file_path("path", lifetime.path))
        if file and blueprint:
            warn_of_suffix(file.path, "a mapped buffer")
        sweep()
        if lifetime.exist_ok:
            cls._upgrade(file or place, lifetime.force)
        first = Alias(file.path) if file else blueprint
        assert first is not None
        with contextlib.ExitStack() as undo:
            segment = named = create(place, first, lifetime)
            undo.callback(named.attachment.close)
            if file:
                segment = create(file, blueprint or blueprint_in(file, cls._parsers), lifetime)
                undo.callback(segment.attachment.close)
                segment.attachment.name_holder = named.attachment
            yield (self := cls._over(segment, place))
            if seed is not None:
                stream = segment.core.next_stream(seed)
                _attached_streams.setdefault((segment.header.identity, seed), stream)
                self._seed(seed, stream)
            is_keeper = not (segment.ready and supervision.in_worker)  # or else a worker, a guest
            if is_keeper:
                segment.become_keeper()
            safe_point()  # the last, since the next step may replace rows
            for made in (segment, named):
                if not made.ready:
                    made.mark_ready()
            segment.attachment.is_resumable = is_keeper and lifetime.exist_ok and lifetime.is_named
            undo.pop_all()

    @classmethod
    @opens
    def attach(cls, name: str, *, timeout: float | None = 0, seed: int | None = None) -> Self:
        """Open what another process created, waiting up to `timeout` seconds for it to appear.

        Raises `FileNotFoundError` if it does not. `seed` makes this handle's draws repeatable.
        """
        seed = _checked(seed)
        self = cls._attach(way_to(Name.of(name)), timeout)
        if seed is not None:
            if (key := (self._segment.header.identity, seed)) not in _attached_streams:
                _attached_streams[key] = self._segment.core.next_stream(seed)
            self._seed(seed, _attached_streams[key])
        return self

    @classmethod
    @opens
    def _attach(cls, place: Name, timeout: float | None, only: bytes | None = None) -> Self:
        cls._upgrade(place, False)
        segment = named = attach(place, {**cls._parsers, ALIAS: Alias.parse}, timeout, only)
        if isinstance(named.blueprint, Alias):
            with closed_on_error(named.attachment):
                cls._upgrade(file := Place(named.blueprint.path), False)
                segment = attach(file, cls._parsers, 0, only)
                segment.attachment.name_holder = named.attachment
        with closed_on_error(segment.attachment):
            return cls._over(segment, place)

    @property
    def name(self) -> str:
        """What other processes pass to `attach`."""
        self._segment.attachment.is_known_elsewhere = True
        return self._name

    def shutdown(self) -> None:
        """Make every wait and write, in every process, raise `ClosedError`. Reads still work."""
        self._segment.core.set_shut_down(True)

    @uninterrupted
    def close(self) -> None:
        """Detach this handle. The last one to close removes the name, unless it is persistent.

        Garbage collection and interpreter exit do the same. A chosen name also stays if a process
        that had it from `create` was killed, or gave `exist_ok` and is failing with an exception.
        It stays until the next `create` has taken it over.
        """
        self._segment.attachment.close()

    @uninterrupted
    def __exit__(self, *exception: object) -> None:
        self._segment.attachment.has_ended_well = not any(exception)
        self.close()

    def _give_up(self) -> None:
        attachment = self._segment.attachment
        attachment.is_given_up = True
        attachment.orphans_on_failure |= (
            attachment.has_replaced
        )  # it has the only rows that are left
        attachment.hand_back()
        self.close()

    @uninterrupted
    def unlink(self) -> None:
        """Remove the name now. Open handles keep working; the memory goes with the last.

        A file given as `path` stays.
        """
        self._segment.attachment.unlink()

    def __reduce__(self) -> tuple[Any, ...]:
        self._segment.core.require_open()
        refuse_torch_save(self)
        identity, route = self._segment.header.identity, self._segment.attachment.route(self._name)
        return _reattach, (type(self), self._name, machine_identity(), identity, route.path)

    def __setattr__(self, name: str, value: object) -> None:
        refuse_option(self, name)
        super().__setattr__(name, value)

    def _fill(self) -> str:
        """For `repr`. It takes no seat, and changes nothing."""
        raise NotImplementedError

    def __repr__(self) -> str:
        state = " (closed)"
        if self._segment.attachment.mapping is not None:
            with contextlib.suppress(ClosedError):
                state = f": {self._fill()}"
        return f"<{type(self).__name__} {self._name!r}{state}>"


def refuse_option(handle: object, name: str) -> None:
    """For `__setattr__`. Other libraries' buffers have these attributes, and ours ignore them."""
    if name in _OPTIONS:
        raise AttributeError(
            f"{name} cannot be assigned to a {type(handle).__name__}; give it to create(), or to "
            "each call that takes it"
        )


def refuse_torch_save(handle: object) -> None:
    """For `__reduce__`. Most pickles are for another process, but these are for another day."""
    if sys._getframe(2).f_globals.get("__name__") == "torch.serialization":
        raise TypeError(
            f"torch.save would hold only the name of this {type(handle).__name__}, and none of "
            "its data; leave it out, and store a buffer with its own save(path)"
        )


def _reattach(
    kind: type[Handle], name: str, machine: object, identity: bytes, route: str
) -> Handle:
    if identity in stand_ins:
        stand_in: Handle = pickle.loads(stand_ins[identity])
        return stand_in
    advice = "a pickle holds only a name, so to keep rows, use save(path) and load(path)"
    if machine != machine_identity():
        raise FileNotFoundError(
            errno.ENOENT,
            f"buffer {name!r} was in the shared memory of another machine or container, or of "
            f"this one before it restarted; {advice}; to span nodes, use "
            "shmreplay.ray.Collectors or ShardedBuffer",
        )
    for place in Name.of(name), Route(route, name):
        with contextlib.suppress(FileNotFoundError):
            return kind._attach(place, 0, identity)
    raise FileNotFoundError(errno.ENOENT, f"the buffer {name!r} of this pickle has gone; {advice}")


def _checked(seed: int | None) -> int | None:
    return None if seed is None else integer("seed", seed, 0, 2**128)

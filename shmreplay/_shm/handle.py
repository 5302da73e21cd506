"""What every shared object has: a name, a lifetime, and a way into other processes."""

import contextlib
import errno
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np

from .._arguments import FilePath, file_path, flag, integer, warn_of_suffix
from .interrupts import enters, opens, uninterrupted
from .linux import machine_identity
from .names import Name, Place, sweep
from .segment import (
    ALIAS,
    Alias,
    Blueprint,
    Parser,
    Segment,
    attach,
    blueprint_in,
    closed_on_error,
    create,
)


class Closing:
    """A `with` block closes it."""

    def close(self) -> None:
        raise NotImplementedError

    @enters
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

    def _open(self) -> None:
        raise NotImplementedError

    @classmethod
    def _over(cls, segment: Segment, name: Name, seed: int | None) -> Self:
        self = cls.__new__(cls)
        self._segment, self._name = segment, name.name
        segment.attachment.close_with(self)
        segment.core.watch((segment.attachment.companion or segment.attachment).warn_if_vanished)
        if seed is not None:
            segment.core.seed(int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]))
        self._open()
        return self

    @classmethod
    @contextlib.contextmanager
    def _creating(
        cls,
        blueprint: Blueprint | None,
        *,
        name: str | None = None,
        persist: bool = False,
        exist_ok: bool = False,
        seed: int | None = None,
        path: FilePath | None = None,
    ) -> Iterator[Self]:
        """Until the block ends nobody can attach, and an error in it leaves nothing behind.

        With a `path`, the name is only an alias of that file; with no blueprint, the file exists.
        """
        seed, persist, exist_ok = _seed(seed), flag("persist", persist), flag("exist_ok", exist_ok)
        place = Name.automatic() if name is None else Name.of(name)
        file = None if path is None else Place(file_path("path", path))
        if file and blueprint:
            warn_of_suffix(file.path, "a mapped buffer")
        sweep(automatic_only=True)
        first = Alias(file.path) if file else blueprint
        assert first is not None
        with contextlib.ExitStack() as undo:
            segment = named = create(
                place, first, persist=persist, exist_ok=exist_ok, automatic=name is None
            )
            undo.callback(named.attachment.close)
            if file:
                blueprint = blueprint or blueprint_in(file, cls._parsers)
                segment = create(file, blueprint, persist=True, exist_ok=exist_ok, automatic=False)
                undo.callback(segment.attachment.close)
                segment.attachment.companion = named.attachment
            yield cls._over(segment, place, seed)
            for made in (segment, named):
                if not made.ready:
                    made.mark_ready()
            undo.pop_all()

    @classmethod
    @opens
    def attach(cls, name: str, *, timeout: float | None = 0, seed: int | None = None) -> Self:
        """Open what another process created, waiting up to `timeout` seconds for it to appear.

        Raises `FileNotFoundError` if it does not. `seed` makes this handle's draws repeatable.
        """
        place, seed = Name.of(name), _seed(seed)
        segment = named = attach(place, {**cls._parsers, ALIAS: Alias.parse}, timeout)
        if isinstance(named.blueprint, Alias):
            with closed_on_error(named.attachment):
                segment = attach(Place(named.blueprint.path), cls._parsers, 0)
                segment.attachment.companion = named.attachment
        return cls._over(segment, place, seed)

    @property
    def name(self) -> str:
        """What other processes pass to `attach`."""
        return self._name

    def shutdown(self) -> None:
        """Make every wait and write, in every process, raise `ClosedError`. Reads still work."""
        self._segment.core.set_shut_down(True)

    @uninterrupted
    def close(self) -> None:
        """Detach this handle. The last one to close removes the name, unless it is persistent.

        Garbage collection and interpreter exit do the same.
        """
        self._segment.attachment.close()

    @uninterrupted
    def unlink(self) -> None:
        """Remove the name now. Open handles keep working; the memory goes with the last.

        A file given as `path` stays.
        """
        self._segment.attachment.unlink()

    def __reduce__(self) -> tuple[Any, ...]:
        self._segment.core.require_open()
        return _reattach, (type(self), self._name, machine_identity())

    def __repr__(self) -> str:
        closed = " (closed)" if self._segment.attachment.mapping is None else ""
        return f"<{type(self).__name__} {self._name!r}{closed}>"


def _reattach(kind: type[Handle], name: str, machine: tuple[str, int]) -> Handle:
    if machine == machine_identity():
        return kind.attach(name)
    raise FileNotFoundError(
        errno.ENOENT,
        f"buffer {name!r} is in the shared memory of another machine or container; "
        "to span nodes, use shards: shmreplay.ray.ShardedBuffer",
    )


def _seed(seed: int | None) -> int | None:
    return None if seed is None else integer("seed", seed, 0, 2**128)

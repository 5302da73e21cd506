"""Where the shared buffer comes from: it is made, joined under its name, or unpickled."""

import contextlib
import errno
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._loading.options import compressed
from .._replay.buffer import ReplayBuffer
from .._ring.steps import StepLayout
from .._shm.names import Name, is_in_use, opened
from .._shm.segment import EVERY_KIND, look_at
from .._storage.sources import past_in
from .._trajectory.buffer import TrajectoryBuffer
from .._values.field import Field
from .steps import FLAG, REWARD

Shared = ReplayBuffer | TrajectoryBuffer


class Wanted(NamedTuple):
    episodes: bool
    obs: Field | dict[str, Field]
    action: Field
    frame_stack: Any
    frames: int  # in the largest stack
    alpha: float | None
    name: str | None
    seed: int | None
    exist_ok: bool
    overwrite: bool
    may_join: bool  # one that is in use; not if collectors came to a failed run's meanwhile


def as_stored(obs: Any, action: Field, frame_stack: Any, compress: Any) -> tuple[Any, int]:
    """The observation's fields, compressed as `load` would; and the frames in its largest stack."""
    if frame_stack == 1 and compress is None:
        return obs, 1
    layout = StepLayout.of(1, observation=obs, action=action, frame_stack=frame_stack)
    return compressed(layout, compress, None).schema.tree()["obs"], layout.frame_stack


def holds_rows_of_failed_run(name: str | None) -> bool:
    if name is not None and not _is_running(name):
        with contextlib.suppress(FileNotFoundError), look_at(Name.of(name), EVERY_KIND) as left:
            return bool(left and isinstance(left.core, _core.Ring) and left.core.glance())
    return False


def create_or_join(wanted: Wanted, buffer_size: int, n_envs: int) -> Shared:
    """A running buffer keeps its capacity, which depends on the `n_envs` that it was made for."""
    # In episodes, each environment's first observation takes slots too.
    capacity = (buffer_size + wanted.episodes * wanted.frames) * n_envs
    try:
        return _create(wanted, capacity, wanted.exist_ok)
    except (FileExistsError, ValueError) as refusal:
        if wanted.name is None:
            raise
        if not (wanted.exist_ok or (wanted.may_join and _is_running(wanted.name))):
            raise
        try:
            running = _kind(wanted.episodes).attach(wanted.name)
        except FileNotFoundError:  # so the refusal was not about a running buffer
            raise refusal from None
    with running:
        _require_suitable(wanted, n_envs, running)
        return _create(wanted, running.capacity, True)  # which checks the remaining options


def _is_running(name: str) -> bool:
    with contextlib.suppress(FileNotFoundError), opened(Name.of(name)) as fd:
        return is_in_use(fd)
    return False


def _kind(episodes: bool) -> type[Shared]:
    return TrajectoryBuffer if episodes else ReplayBuffer


def _create(wanted: Wanted, capacity: int, exist_ok: bool) -> Shared:
    seed = _seed() if wanted.seed is None else wanted.seed
    options: dict[str, Any] = {"name": wanted.name, "exist_ok": exist_ok, "seed": seed}
    options |= {"overwrite": wanted.overwrite, "alpha": wanted.alpha}
    if wanted.episodes:
        options["frame_stack"] = wanted.frame_stack
        return TrajectoryBuffer.create(wanted.obs, wanted.action, capacity, **options)
    fields = {"obs": wanted.obs, "action": wanted.action, "reward": REWARD, "next_obs": wanted.obs}
    return ReplayBuffer.create(
        fields | {"terminated": FLAG, "truncated": FLAG}, capacity, **options
    )


def _require_suitable(wanted: Wanted, n_envs: int, running: Shared) -> None:
    for key, needed in ("obs", wanted.obs), ("action", wanted.action):
        if (found := running.fields.get(key)) != needed:
            raise ValueError(
                f"buffer {running.name!r} is running with other spaces: this model needs {key} to "
                f"be {needed}, and it has {found}; choose another name"
            )
    if running.capacity < (slots := (1 + wanted.episodes * wanted.frames) * n_envs):
        raise ValueError(
            f"buffer {running.name!r} is too small: a step of {n_envs} environments needs {slots} "
            f"slots, and it has {running.capacity}; choose another name"
        )


def pickled(shared: Shared) -> dict[str, Any]:
    """Whether it holds episodes, its history, and a checkpoint; and the handle that saved them."""
    access = shared._access
    with tempfile.TemporaryDirectory() as directory:
        shared.save(file := Path(directory, "buffer.h5"))
        saved = isinstance(shared, TrajectoryBuffer), access.history(), file.read_bytes()
    return {"_saved": saved, "_saver": (access.identity, access.token(0))}


def unpickled(
    saved: tuple[bool, bytes, bytes], saver: tuple[bytes, int] | None, name: str | None
) -> Shared:
    episodes, history, checkpoint = saved
    kind = _kind(episodes)
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "buffer.h5")).write_bytes(checkpoint)
        past = past_in(str(file))
        try:
            shared = kind.load(file, name=name, seed=_seed())
        except FileExistsError:  # `model.load` has just made it, or else it is a killed run's
            _refuse_another_runs_rows(kind, str(name), history)
            shared = kind._take_over(str(name), _seed())
            access = shared._access
            if saver and saver[0] == access.identity and access.is_alive(saver[1]):
                copy = kind.load(file, seed=_seed())
                warnings.warn(
                    f"{name!r} is still running; this copy is {copy.name!r}", stacklevel=3
                )
                return copy
            _catch_up(shared, file, history, past.added if past else 0)
    shared._access.continue_history(history, past)
    return shared


def _refuse_another_runs_rows(kind: type[Shared], name: str, history: bytes) -> None:
    if _is_running(name):
        return
    with kind.attach(name) as left:
        if left._access.history() != history:
            raise FileExistsError(
                errno.EEXIST,
                f"buffer {name!r} still holds the rows of another run, which did not end well; "
                f"run `shmreplay rm {name}`, or choose another name",
            )


def _catch_up(running: Shared, file: Path, history: bytes, added: int) -> None:
    """Gives it the file's rows, unless it has them or their successors."""
    if running._access.history() == history:
        if running.stats()["added"] >= added:
            return
        running.clear()  # they are this run's older rows, or the start of a restore that was killed
    running._access.continue_history(history, None)
    running.restore(file)


def _seed() -> int:
    """Follows the algorithm's `seed` through NumPy's global generator, without drawing from it."""
    _, key, position, *_ = np.random.get_state()  # noqa: NPY002
    return hash((*np.asarray(key).tolist(), position)) % 2**64

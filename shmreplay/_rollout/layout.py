"""A rollout's options, and where each field's array lies."""

import math
from typing import Any

import numpy as np

from .. import _core
from .._arguments import integer, real
from .._shm.header import MAX_BODY_BYTES, round_up
from .._values.field import Field
from .._values.nesting import Path
from .._values.schema import Schema, label, with_extras
from .._values.types import Array

MAX_LANES = 2**20
_FLAG = Field((), "bool")
_SCALARS = {
    "reward": Field(),
    "terminated": _FLAG,
    "truncated": _FLAG,
    "value": Field(),
    "log_prob": Field(),
}
COMPUTED = {"advantage": Field(), "returns": Field(), "reward_to_go": Field(), "valid": _FLAG}


class RolloutLayout:
    def __init__(
        self,
        observation: Any,
        action: Any,
        num_envs: int,
        num_steps: int,
        extras: Any,
        gamma: float,
        gae_lambda: float,
    ) -> None:
        self.num_envs = integer("num_envs", num_envs, 1, MAX_LANES)
        self.num_steps = integer("num_steps", num_steps, 1)
        self.gamma = real("gamma", gamma, 0, 1)
        self.gae_lambda = real("gae_lambda", gae_lambda, 0, 1)
        fixed = {"obs": observation, "action": action, **_SCALARS}
        self.added = with_extras(fixed, extras, (*COMPUTED, "final_value"))
        self.schema = Schema(self.added.tree() | COMPUTED)
        self.capacity = self.num_envs * self.num_steps
        self.offsets: dict[Path, int] = {}
        end = 8 + 16 * self.num_envs
        for path, field in self.schema.fields.items():
            if field.is_variable:
                raise ValueError(
                    f"{label(path)}: a rollout is one block that is read in place, so every value "
                    "needs a fixed shape; pad it, or use a SharedQueue"
                )
            if field.store_as is not None or field.compress:
                raise ValueError(
                    f"{label(path)}: a rollout is read in place; drop store_as and compress"
                )
            self.offsets[path] = round_up(end, 64)
            end = self.offsets[path] + self.capacity * math.prod(field.shape) * field.dtype.itemsize
        self.body_bytes = end
        if end > MAX_BODY_BYTES:
            raise ValueError(
                f"{self.num_steps:,} steps of {self.num_envs:,} environments are too many"
            )

    def describe(self) -> dict[str, Any]:
        options = {
            name: getattr(self, name) for name in ("num_envs", "num_steps", "gamma", "gae_lambda")
        }
        return {"kind": "RolloutBuffer", "fields": self.added.to_json(), **options}

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> "RolloutLayout":
        options = dict(options)
        extras = Schema.from_json(options.pop("fields")).tree()
        observation, action = extras.pop("obs"), extras.pop("action")
        extras = {name: field for name, field in extras.items() if name not in _SCALARS}
        return cls(observation, action, extras=extras, **options)

    def core(
        self, mapping: _core.Mapping, lock_fd: int, probe_fd: int, body_at: int
    ) -> _core.Seats:
        return _core.Seats(mapping, lock_fd, probe_fd)

    def columns(self, body: Array) -> list[Array]:
        return [
            np.ndarray(
                (self.num_steps, self.num_envs, *field.shape), field.dtype, body, self.offsets[path]
            )
            for path, field in self.schema.fields.items()
        ]

"""From the arguments of Stable-Baselines3's `add` to a row for each environment, and back."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arguments import brief
from .._values.batch import Batch
from .._values.convert import as_array
from .._values.field import Field
from .._values.types import Array

FLAG, REWARD = Field((), "bool"), Field()
_TIME_LIMIT = "TimeLimit.truncated"


class Step(NamedTuple):
    """One step of every environment, in the order of the shared buffer's fields."""

    obs: Any
    action: Array
    reward: Array
    next_obs: Any
    terminated: Array
    truncated: Array


def with_odds(batch: Batch) -> dict[str, Any]:
    return {**batch, "ids": batch.ids, "weights": batch.weights}


def one_each(label: str, value: Any, field: Field, n_envs: int) -> Array:
    """`value` as `[n_envs, *field.shape]`, broadcast and cast as NumPy's assignment does."""
    array, shape = as_array(value, label), (n_envs, *field.shape)
    if array.shape == shape and array.dtype == field.dtype:
        return array
    if array.size == n_envs == math.prod(shape):  # one number each, however they are laid out
        array = array.reshape(shape)
    result = np.empty(shape, field.dtype)
    try:
        result[...] = array
    except ValueError:
        raise _wrong_shape(label, shape, array) from None
    return result


def actions(value: Any, field: Field, n_envs: int) -> Array:
    """Actions are stored flat, whatever the shape of their space."""
    array, shape = as_array(value, "action"), (n_envs, *field.shape)
    if array.size != math.prod(shape):
        raise _wrong_shape("action", shape, array)
    return one_each("action", array.reshape(shape), field, n_envs)


def observations(label: str, value: Any, fields: Field | dict[str, Field], n_envs: int) -> Any:
    """Entries that the space does not have are left out."""
    if isinstance(fields, Field):
        return one_each(label, value, fields, n_envs)
    if not isinstance(value, Mapping) or not all(key in value for key in fields):
        found = list(value) if isinstance(value, Mapping) else value
        raise ValueError(f"{label}: expected a dict with {list(fields)}, got {brief(found)}")
    return {
        key: one_each(f"{label}[{key!r}]", value[key], field, n_envs)
        for key, field in fields.items()
    }


def time_limits(infos: Any, n_envs: int) -> Array:
    """Which environments ran out of time, from a dict for each or from gymnasium's one for all."""
    if isinstance(infos, Mapping):
        flags = infos.get(_TIME_LIMIT, False)
    else:
        try:
            flags = [bool(info.get(_TIME_LIMIT)) for info in infos]
        except (TypeError, AttributeError):
            raise TypeError(
                f"infos: expected a dict, or one for each environment, got {brief(infos)}; "
                "with handle_timeout_termination=False they are not read"
            ) from None
    return one_each("infos", flags, FLAG, n_envs)


def _wrong_shape(label: str, shape: tuple[int, ...], array: Array) -> ValueError:
    return ValueError(
        f"{label}: expected shape {shape}, got {array.shape}; "
        f"pass a value for each of the buffer's n_envs={shape[0]} environments"
    )

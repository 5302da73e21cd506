"""`Rule`: the arguments of `select`, checked, and the verdicts that they give."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np

from .. import _core
from .._arguments import brief, real
from .._reading.keys import KeyPlan
from .._reading.source import RingSource
from .._ring.removal import used_ids
from .._ring.steps import needs_episodes
from .._values.convert import as_array, cast, fit
from .._values.nesting import Key, is_key
from .._values.schema import label
from .._values.types import Array, Ids
from .rows import NoneLeft, Rows

Where = Mapping[Any, Any] | Callable[[Rows], Any]
Weight = float | Key | Callable[[Rows], Any]

_OUT, _LATER = np.float32(-1), np.float32("nan")  # the verdicts that are no weight
_LEAST, _MOST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_FEW = 8  # values, which are quicker to compare one by one


class Rule:
    def __init__(
        self, source: RingSource, where: Any, ids: Any, weight: Any, balance: Any, half_life: Any
    ) -> None:
        self._source, self._tests = source, list[Callable[[Rows], Array]]()
        given = {"where": where, "weight": weight, "balance": balance, "half_life": half_life}
        words = [f"{name}={_in_words(value)}" for name, value in given.items() if value is not None]
        self.words = ", ".join(words + ["ids=..."] * (ids is not None))
        if ids is not None:
            listed = used_ids(source.ring, list(ids) if isinstance(ids, Set) else ids)
            listed = np.sort(np.append(listed, -1))
            self._tests.append(lambda rows: _is_listed(listed, rows.ids))
        if where is not None:
            self._tests.append(self._as_test(where))
        self.weight, self._weigh = self._as_weight(weight)
        self.balance, self._balanced = self._as_balance(balance)
        self.half_life = 0.0 if half_life is None else real("half_life", half_life, 0)
        if half_life is not None and not half_life:
            raise ValueError("half_life: expected a number of rows above 0, or None")
        self.asks = bool(self._tests or self._weigh or self._balanced)
        self.has_functions = callable(where) or callable(weight)
        self.only_chooses = weight is None and balance is None and half_life is None

    def _one_array(self, key: Any, keyword: str) -> KeyPlan:
        planned = self._source.key_plans.of(key, keyword)
        column = planned.plan.outputs[0].column
        if not planned.is_array or (column.is_variable and column.dtype.kind not in "SU"):
            what = "has any length" if planned.is_array else "has several fields"
            raise TypeError(f"{keyword}: {label(planned.path)} {what}; expected one plain field")
        return planned

    def _as_test(self, where: Any) -> Callable[[Rows], Array]:
        if callable(where):
            return functools.partial(_flags_from, where)
        if not isinstance(where, Mapping):
            hint = "; pass ids as ids=" if hasattr(where, "__len__") and not is_key(where) else ""
            raise TypeError(f"where: expected a dict or a function, got {brief(where)}{hint}")
        return functools.partial(_matches, list(self._wanted(where, ())))

    def _wanted(self, where: Mapping[Any, Any], above: tuple[Any, ...]) -> Any:
        """Each path with its values. Nested dicts spell paths too."""
        for key, values in where.items():
            path = self._source.key_plans.of((*above, key) if above else key, "where").path
            if isinstance(values, Mapping):
                yield from self._wanted(values, path)
            else:
                yield path, _as_values(self._one_array(path, "where"), values)

    def _as_weight(self, weight: Any) -> tuple[float, Callable[[Rows], Any] | None]:
        """The one number, which is negative for the ring's own masses; and else a function."""
        if weight is None:
            return -1, None
        if callable(weight):
            return 1, weight
        if not is_key(weight):
            if not isinstance(weight, int | float | np.number):
                raise TypeError(
                    f"weight: expected a number, a path or a function, got {brief(weight)}"
                )
            number = real("weight", weight, 0, _MOST)
            return number and max(number, 2 * _LEAST), None
        planned = self._one_array(weight, "weight")
        output = planned.plan.outputs[0]
        if output.shape not in ((), (1,)) or output.column.dtype.kind in "SU":
            raise TypeError(f"weight: expected {label(planned.path)} to be one number for each row")
        return 1, lambda rows: rows[weight]

    def _as_balance(self, balance: Any) -> tuple[int, Key | None]:
        layout = self._source.ring.layout
        if balance is None:
            return _core.UNBALANCED, None
        if not is_key(balance):
            raise TypeError(f"balance: expected 'episode' or a path, got {brief(balance)}")
        if balance == "episode" and layout.has_episodes:
            return _core.BY_EPISODE, None
        if balance == "episode" and balance not in layout.schema.structure:
            raise needs_episodes("balance='episode'")
        planned = self._one_array(balance, "balance")
        if planned.plan.outputs[0].column.dtype.kind not in "biuSU":
            raise TypeError(
                f"balance: {label(planned.path)} holds floats, and nearly each would be a group of "
                "its own; expected integers, flags or text"
            )
        return _core.BY_KEY, balance

    def verdicts(self, rows: Rows) -> tuple[Array, Ids | None]:
        """For each row, its weight or one of the other verdicts; and with `balance`, its key.

        Each part of the rule sees only the rows that passed those before it.
        """
        verdicts = np.full(len(rows), _OUT)
        keys = None if self._balanced is None else np.zeros(len(rows), np.int64)
        places: Any = slice(None)
        with contextlib.suppress(NoneLeft):
            for number, test in enumerate(self._tests, 1):
                passed = test(rows)
                if number == len(self._tests) and not self._weigh and keys is None:
                    verdicts[places] = np.where(passed, np.float32(abs(self.weight)), _OUT)
                    break
                if rows._obstacles is not None or not passed.all():
                    _void(rows, verdicts, places)
                    passed = passed if rows._obstacles is None else passed & (rows._obstacles >= 0)
                    places = np.arange(len(verdicts))[places][passed]
                    if not (rows := Rows(rows._blocks, rows.ids[passed])):
                        break
            else:
                if keys is not None and self._balanced is not None:
                    keys[places] = _keys_of(rows[self._balanced])
                weigh = self._weigh
                verdicts[places] = _weights_from(weigh, rows) if weigh else abs(self.weight)
        _void(rows, verdicts, places)
        return verdicts, keys


def _void(rows: Rows, verdicts: Array, places: Any) -> None:
    """For the rows that could not be read."""
    if (obstacles := rows._obstacles) is not None:
        void = np.where(obstacles == ~_core.BUSY, _LATER, _OUT)
        verdicts[places] = np.where(obstacles < 0, void, verdicts[places])


def _in_words(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__) if callable(value) else brief(value)


def _as_values(planned: KeyPlan, given: Any) -> Any:
    """One value or a list of them, each as the field would store it."""
    output, name = planned.plan.outputs[0], f"where: {label(planned.path)}"
    column, given = output.column, list(given) if isinstance(given, Set) else given
    if callable(given):
        raise TypeError(f"{name}: expected values; a function goes in place of the whole dict")
    if column.dtype.kind in "SU":
        kind, texts = str if column.dtype.kind == "U" else bytes, np.ravel(np.array(given, object))
        if output.shape or not all(isinstance(text, kind) for text in texts):
            raise TypeError(f"{name}: expected {kind.__name__} or a list of it, got {brief(given)}")
        return frozenset(texts)
    array = as_array(given, name, exact=column.dtype.kind in "biu")
    if output.shape == (1,) and array.ndim == 1:
        array = array[:, None]
    if not array.size:
        return np.empty((0, *output.shape), column.dtype)
    stored = fit(array, output.shape, column.stored, name, array.ndim > len(output.shape))
    if stored.dtype.kind == "f" and np.isnan(stored).any():
        raise ValueError(f"{name}: nothing equals NaN; pass a function that calls np.isnan")
    return np.unique(cast(stored, column.dtype, name), axis=0)


def _is_listed(ascending: Array, found: Array) -> Array:
    passed: Array = ascending.take(ascending.searchsorted(found), mode="clip") == found
    return passed


def _matches(wanted: list[tuple[Key, Any]], rows: Rows) -> Array:
    passed = [_is_among(rows[path], values) for path, values in wanted]
    return functools.reduce(np.logical_and, passed) if passed else np.ones(len(rows), bool)


def _is_among(found: Array, values: Any) -> Array:
    if isinstance(values, frozenset):
        return np.fromiter(map(values.__contains__, found), bool, len(found))
    if not len(values):
        return np.zeros(len(found), bool)
    if found.ndim == 1 and len(values) > _FEW:
        return _is_listed(values, found)
    axes = tuple(range(1, found.ndim))
    each = ((found == value).all(axes) if axes else found == value for value in values)
    passed: Array = functools.reduce(np.logical_or, each)
    return passed


def _keys_of(values: Array) -> Any:
    """Text and arrays go by a 64-bit hash."""
    if values.dtype == object:
        return list(map(hash, map(tuple, values) if values.ndim > 1 else values))
    if values.size == len(values):
        return values.reshape(-1).astype(np.int64, copy=False)
    return [hash(value.tobytes()) for value in values]


def _result_of(function: Callable[[Rows], Any], rows: Rows, keyword: str, kind: str) -> Array:
    count, ids = len(rows), rows.ids
    ids.flags.writeable = False
    try:
        result = function(rows)
    except StopIteration as error:  # which would pass for the end of a loader
        raise RuntimeError(f"{keyword}: its function raised StopIteration") from error
    except Exception as error:
        error.add_note(f"in a selection's {keyword}= function, on {count:,} rows from id {ids[0]}")
        raise
    finally:
        rows.ids = ids
        rows._values.clear()  # which it may have changed
    array = result if type(result) is np.ndarray and result.dtype.char in "?fd" else None
    if array is None:
        if result is None:
            raise TypeError(f"{keyword}: its function returned None; expected {kind} for each row")
        array = as_array(result, f"{keyword}: its function's result")
    if array.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{keyword}: its function gets a block of rows, and must return {kind} for each; "
            f"expected shape ({count},), got {array.shape}"
        )
    return array.reshape(count)


def _flags_from(function: Callable[[Rows], Any], rows: Rows) -> Array:
    flags = _result_of(function, rows, "where", "a bool")
    if flags.dtype != bool:
        _require(rows, flags, (flags == 0) | (flags == 1), "where", "a bool; compare, as in x > 0")
    return flags.astype(bool, copy=False)


def _weights_from(function: Callable[[Rows], Any], rows: Rows) -> Array:
    weights = _result_of(function, rows, "weight", "a number")
    if not (weights.min() >= _LEAST and weights.max() <= _MOST):
        wide = weights.astype(np.float64)
        _require(rows, wide, (wide >= 0) & (wide <= _MOST), "weight", f"0 to {_MOST:.1e}")
        return np.where(wide > 0, np.clip(wide, _LEAST, _MOST), 0)  # small is not never
    return weights


def _require(rows: Rows, results: Array, is_fine: Array, keyword: str, expected: str) -> None:
    if rows._obstacles is not None:
        is_fine = is_fine | (rows._obstacles < 0)
    if not is_fine.all():
        result, row = results[at := int(is_fine.argmin())], rows.ids[at]
        hint = " (a return is NaN if its first steps had gone, and so is a deferred priority)"
        is_hinted = bool(np.isnan(result)) and rows._blocks.ring.layout.has_episodes
        raise ValueError(
            f"{keyword}: got {result} for id {row}{hint * is_hinted}; expected {expected}"
        )

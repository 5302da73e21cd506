"""`load_state`: from a checkpoint's state into a learner's own objects, all of them or none."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from .._arguments import FilePath, brief, file_path, suggestion
from .._errors import FormatError
from .._shm.exiting import file_work
from .._shm.interrupts import interrupted_safely, safe_point, uninterrupted
from .._storage.sources import described, open_ours
from .._values.modules import plain_state, unwrapped, why_not_plain, without_wrappers
from .._values.state import (
    MAX_DEPTH,
    Place,
    Stateful,
    has_state,
    is_foreign_array,
    kind_of,
    spelled,
)
from .._values.tensors import dtype_name, is_tensor, memory_of, mover

_ANYTHING = "; None in its place would take anything"


@interrupted_safely
def load_state(path: FilePath, into: Any = None) -> Any:
    """The `state` that `save` put into this checkpoint.

    `into` is nested as that was. Its objects, tensors and arrays are loaded in place, its other
    values are replaced, and the whole is returned. If any part does not match, `ValueError` names
    it, and nothing has changed. Without `into`, each object comes as its state dict, on the CPU.
    """
    what = described(path := file_path("path", path))
    with file_work(), contextlib.ExitStack() as stack:
        if (source := open_ours(stack, path)) is None or source.past is None:
            raise FormatError(f"{what} is not a checkpoint that save() wrote")
        try:
            saved = source.state()
        except MemoryError as error:
            error.add_note(f"while reading the state in {what}")
            raise
    steps = _Steps(what)
    result = steps.plan(saved, into, ())
    safe_point()
    steps.take()
    return result


def _plain(saved: Any, like: Any = None) -> Any:
    """With the kinds of dict and tuple that `like` has, such as a Counter or a named tuple."""
    if isinstance(saved, Stateful):
        return _plain(saved.state, like)
    if isinstance(saved, dict):
        known = like if isinstance(like, dict) else {}
        (result := copy.copy(known)).clear()  # the copy has a module's `_metadata` too
        for key, part in saved.items():
            result[key] = _plain(part, known.get(key))
        return result
    if isinstance(saved, list | tuple):
        is_alike = isinstance(like, type(saved)) and len(like) == len(saved)
        parts = list(map(_plain, saved, like if is_alike else [None] * len(saved)))
        return parts if isinstance(saved, list) else _as_tuple(parts, like if is_alike else ())
    return saved


def _as_tuple(parts: list[Any], like: Any) -> Any:
    return like._make(parts) if hasattr(like, "_make") else tuple(parts)


def _is_array(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, np.ndarray)


def _must_match(value: Any, depth: int) -> bool:
    if depth > MAX_DEPTH:
        raise ValueError(f"into nests more than {MAX_DEPTH} deep, or holds itself")
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return any(_must_match(part, depth + 1) for part in parts)
    return _is_array(value) or is_foreign_array(value) or has_state(value)


def _shown(value: Any) -> str:
    if _is_array(value) or is_foreign_array(value):
        return f"{dtype_name(value.dtype)} {tuple(value.shape)}"
    if isinstance(value, Stateful) or has_state(value):
        return f"a {value.kind if isinstance(value, Stateful) else kind_of(value)}"
    if isinstance(value, list | tuple):
        return f"a {'list' if isinstance(value, list) else 'tuple'} of {len(value)}"
    return "a dict" if isinstance(value, Mapping) else brief(value)


class _Steps:
    """`plan` checks all that can be checked, and changes nothing. `take` then loads."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._objects: list[tuple[Place, Any, Any, Any]] = []  # with their new and their old states
        self._sure: list[Callable[[], object]] = []  # steps that cannot fail
        self._claims: dict[object, tuple[Place, Any]] = {}

    def _mismatch(self, place: Place, theirs: str, ours: str, remedy: str = "") -> ValueError:
        return ValueError(
            f"{spelled('into', place)}: {self._what} has {theirs}, and this has {ours}{remedy}"
        )

    def plan(self, saved: Any, into: Any, place: Place) -> Any:
        """Returns what is to stand in this place."""
        if has_state(into):
            self._plan_object(saved, unwrapped(into), place)
        elif _is_array(into):
            self._plan_array(saved, into, place)
        elif is_foreign_array(into):
            return self._matching(saved, into, place)
        elif isinstance(into, Mapping | list | tuple):
            return self._plan_parts(saved, into, place)
        elif into is not None and isinstance(saved, Stateful | dict | list | tuple):
            raise self._mismatch(place, _shown(saved), _shown(into), _ANYTHING)
        else:
            return _plain(saved)
        return into

    def _plan_parts(self, saved: Any, into: Any, place: Place) -> Any:
        """One that has only plain values, such as a list of scores, may have grown."""
        given, is_dict = saved, isinstance(into, Mapping)
        saved = saved.state if isinstance(saved, Stateful) else saved
        if not isinstance(saved, dict if is_dict else list | tuple):
            raise self._mismatch(place, _shown(given), _shown(into))
        if not (_must_match(into, len(place)) or (not place and into)):
            if isinstance(given, Stateful) or _has_objects(saved):
                raise self._mismatch(place, "objects", "nothing to load them into")
            parts = _plain(saved, into)
        elif isinstance(saved, dict):
            self._require_keys(saved, into, place)
            parts = {key: self.plan(saved[key], part, (*place, key)) for key, part in into.items()}
        elif len(saved) != len(into):
            raise self._mismatch(place, _shown(saved), _shown(into))
        else:
            parts = [self.plan(saved[i], part, (*place, i)) for i, part in enumerate(into)]
        if isinstance(into, tuple):
            return _as_tuple(list(parts), into if len(into) == len(parts) else ())
        if not isinstance(into, MutableMapping | list):
            return parts
        self._sure.append(functools.partial(_refill, into, parts))
        return into

    def _require_keys(
        self, saved: Mapping[Any, Any], into: Mapping[Any, Any], place: Place
    ) -> None:
        missing = [key for key in saved if key not in into]
        for key in (key for key in into if key not in saved):
            hint = f"; {suggestion(key, missing)}" if missing else ""
            raise ValueError(f"{spelled('into', (*place, key))} is not in {self._what}{hint}")
        for key in missing:
            raise ValueError(
                f"{spelled('into', (*place, key))} is missing, and {self._what} has it"
                + "; give None for a part that you do not want to load" * (not place)
            )

    def _claim(self, target: object, saved: Any, place: Place) -> None:
        """What stands in two places can take only one value."""
        first, value = self._claims.setdefault(target, (place, saved))
        if value is not saved and not _are_equal(value, saved):
            raise ValueError(
                f"{spelled('into', first)} and {spelled('into', place)} are one, and {self._what} "
                "has two values for them; give two"
            )

    def _matching(self, saved: Any, into: Any, place: Place) -> Any:
        """NumPy's arithmetic makes a scalar of an array with no axes, so those two match."""
        saved = np.asarray(saved) if isinstance(saved, np.generic) else saved
        if not _is_array(saved) or _shown(saved) != _shown(into):
            raise self._mismatch(
                place, _shown(saved), _shown(into), _ANYTHING * (not is_tensor(into))
            )
        return saved

    def _plan_array(self, saved: Any, into: Any, place: Place) -> None:
        if is_tensor(into) and (problem := why_not_plain(into)):
            raise TypeError(f"{spelled('into', place)} {problem}")
        saved = self._matching(saved, into, place)
        strides = into.stride() if is_tensor(into) else into.strides
        is_expanded = any(n > 1 and not step for n, step in zip(into.shape, strides, strict=True))
        if is_expanded or not (is_tensor(into) or into.flags.writeable):
            raise TypeError(f"{spelled('into', place)} is read-only or expanded; give a copy of it")
        self._claim(memory_of(into), saved, place)
        self._sure.append(functools.partial(_copy, saved, into))

    def _plan_object(self, saved: Any, into: Any, place: Place) -> None:
        kind, given = kind_of(into), saved
        saved = saved.state if isinstance(saved, Stateful) else saved
        is_module = hasattr(into, "named_modules")
        if isinstance(given, Stateful) and not is_module and _are_other_kinds(given.kind, kind):
            raise self._mismatch(place, _shown(given), _shown(into))
        if not callable(getattr(into, "load_state_dict", None)):
            raise TypeError(f"{spelled('into', place)}: a {kind} has no load_state_dict")
        self._claim(id(into), saved, place)
        tensors = plain_state(into)
        old = into.state_dict() if tensors is None else tensors
        if isinstance(old, Mapping) != isinstance(saved, dict):
            raise self._mismatch(place, _shown(given), _shown(into))
        if tensors is not None:
            self._require_keys(saved, tensors, place)
            for name, tensor in tensors.items():
                self._plan_array(saved[name], tensor, (*place, name))
            return
        if is_module:
            saved = self._under_own_names(saved, into, old, place)
        elif hasattr(into, "param_groups"):
            self._require_same_parameters(saved, into, place)
        self._objects.append((place, into, _plain(saved, old), copy.deepcopy(_detached(old))))

    def _under_own_names(self, saved: Any, module: Any, old: Any, place: Place) -> dict[str, Any]:
        """Its loader judges shapes, since some modules take the saved ones. It would cast."""
        names = dict(zip(map(without_wrappers(module), old), old, strict=True))
        for name, own in names.items():
            new: Any = saved.get(name)
            if not (is_tensor(new) and is_tensor(old[own])):
                continue
            if new.dtype != old[own].dtype:
                raise self._mismatch((*place, name), str(new.dtype), str(old[own].dtype))
            if not why_not_plain(old[own]) and old[own].numel():
                self._claim(memory_of(old[own]), new, (*place, name))
        return {names.get(name, name): part for name, part in saved.items()}

    def _require_same_parameters(self, saved: Any, optimizer: Any, place: Place) -> None:
        """torch would take the moments of another model, and fail at the next step."""
        groups, ours = saved.get("param_groups"), optimizer.param_groups
        if not isinstance(groups, list) or not isinstance(saved.get("state"), dict):
            return
        sizes = [[len(group["params"]) for group in each] for each in (groups, ours)]
        if sizes[0] != sizes[1]:
            raise self._mismatch(place, f"groups of {sizes[0]} parameters", f"{sizes[1]}")
        for group, our_group in zip(groups, ours, strict=True):
            for number, parameter in zip(group["params"], our_group["params"], strict=True):
                for name in "exp_avg", "square_avg", "momentum_buffer", "sum":
                    moment = saved["state"].get(number, {}).get(name)
                    has_shape = is_tensor(moment) and not why_not_plain(parameter)  # not if lazy
                    if has_shape and moment.shape != parameter.shape:
                        at = (*place, "state", number, name)
                        raise self._mismatch(at, _shown(moment), _shown(parameter))

    @uninterrupted
    def take(self) -> None:
        with contextlib.ExitStack() as undo:
            for place, target, new, old in self._objects:
                undo.callback(_put_back, target, old)
                try:
                    target.load_state_dict(new)
                except (ValueError, TypeError, LookupError, RuntimeError, AttributeError) as error:
                    raise ValueError(
                        f"{spelled('into', place)} does not take its state in {self._what}: "
                        f"{type(error).__name__}: {error}"
                    ) from error
            for step in self._sure:
                step()
            undo.pop_all()
        if torch := sys.modules.get("torch"):
            torch.clear_autocast_cache()  # which holds the old weights, cast


def _are_equal(one: Any, other: Any) -> bool:
    """For saved values. NaN equals NaN."""
    if type(one) is not type(other):
        return False
    if isinstance(one, Stateful):
        return _are_equal(one.state, other.state)
    if isinstance(one, dict):
        return _are_equal(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if _is_array(one) and _shown(one) != _shown(other):
        return False
    same = (one == other) | ((one != one) & (other != other))
    return bool(same.all() if _is_array(one) else same)


def _has_objects(saved: Any) -> bool:
    if isinstance(saved, dict | list | tuple):
        return any(map(_has_objects, saved.values() if isinstance(saved, dict) else saved))
    return isinstance(saved, Stateful)


def _are_other_kinds(one: str, other: str) -> bool:
    """Torch's optimizers and schedulers take each other's state. Users' classes may be renamed."""
    names = {kind.rpartition(".")[2] for kind in (one, other)}
    return one.startswith("torch.") and other.startswith("torch.") and len(names) > 1


def _detached(state: Any) -> Any:
    """So that it can be copied."""
    if isinstance(state, dict):
        result = copy.copy(state)
        for key, part in state.items():
            result[key] = _detached(part)
        return result
    return state.detach() if is_tensor(state) and state.grad_fn else state


def _put_back(target: Any, old: Any) -> None:
    with contextlib.suppress(Exception):  # the first error says more
        target.load_state_dict(old)


def _refill(container: Any, parts: Any) -> None:
    if isinstance(container, list):
        container[:] = parts
        return
    for key in [key for key in container if key not in parts]:
        del container[key]
    for key, part in parts.items():
        container[key] = part


def _copy(saved: Any, into: Any) -> None:
    if not is_tensor(into):
        into[...] = mover(None, copy=False)(saved)
        return
    torch = sys.modules["torch"]
    with torch.inference_mode() if into.is_inference() else torch.no_grad():
        into.copy_(mover(torch.device("cpu"), copy=False)(saved))

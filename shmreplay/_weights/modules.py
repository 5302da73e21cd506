"""The tensors of a torch module that can do without the slow `state_dict` and its reverse."""

import functools
import operator
import sys
from typing import Any

_METHODS = operator.attrgetter(
    "state_dict",
    "load_state_dict",
    "get_extra_state",
    "_save_to_state_dict",
    "_load_from_state_dict",
)
_HOOKS = operator.itemgetter(
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def plain_state(module: Any) -> dict[str, Any] | None:
    """What `state_dict` would hold, in order; None unless copying into it does all of a load."""
    state: dict[str, Any] = {}
    return state if _collect(module, "", state) else None


@functools.lru_cache(maxsize=1024)
def _is_plain(kind: type) -> bool:
    base = getattr(sys.modules.get("torch"), "nn", None)
    return bool(base and issubclass(kind, base.Module) and _METHODS(kind) == _METHODS(base.Module))


def _collect(module: Any, prefix: str, state: dict[str, Any]) -> bool:
    if not _is_plain(type(module)):  # type: ignore[arg-type]
        return False
    own = vars(module)
    if any(_HOOKS(own)) or "state_dict" in own:
        return False
    for name, tensor in own["_parameters"].items():
        if tensor is not None:
            state[prefix + name] = tensor
    for name, tensor in own["_buffers"].items():
        if tensor is not None and name not in own["_non_persistent_buffers_set"]:
            state[prefix + name] = tensor
    for name, child in own["_modules"].items():
        if child is not None and not _collect(child, f"{prefix}{name}.", state):
            return False
    return True

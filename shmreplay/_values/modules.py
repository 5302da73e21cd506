"""A torch module's tensors: under its wrappers, and if it can, without the slow `state_dict`."""

import functools
import operator
import re
import sys
from collections.abc import Callable
from typing import Any

_METHODS = operator.attrgetter(
    "state_dict",
    "load_state_dict",
    "get_extra_state",
    "_save_to_state_dict",
    "_load_from_state_dict",
)
_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
}
# What wrappers add to names. A user's module may have an attribute `module`, but not these.
_PRIVATE_PREFIXES = re.compile(
    r"(?<![^.])_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\."
)
QUANTIZED = "is sparse or quantized; give it as dense floats, and convert it afterwards"
_HOOKS = operator.itemgetter(
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


@functools.lru_cache(maxsize=1024)
def _inner_name(kind: Any) -> str | None:
    """The attribute under which a wrapper of this type keeps its module."""
    of_torch = [base.__name__ for base in kind.__mro__ if base.__module__.startswith("torch.")]
    return next((_WRAPPERS[name] for name in of_torch if name in _WRAPPERS), None)


def unwrapped(module: Any) -> Any:
    while name := _inner_name(module.__class__):
        module = getattr(module, name)
    return module


def without_wrappers(module: Any) -> Callable[[Any], Any]:
    """For the names in a module's state. With no module, DDP's prefix is not certain, and stays."""
    parts = module.named_modules(remove_duplicate=False) if hasattr(module, "named_modules") else ()
    wrapped = [
        (f"{path}.", f"{name}.") for path, part in parts if (name := _inner_name(part.__class__))
    ]

    def rename(name: Any) -> Any:
        if not isinstance(name, str):
            return name
        for start, inner in reversed(wrapped):
            name = name.replace(start + inner, start, 1) if name.startswith(start + inner) else name
        return _PRIVATE_PREFIXES.sub("", name)

    return rename


def without_module(name: str) -> str:
    """Without any part that DDP may have added."""
    return ".".join(part for part in name.split(".") if part != "module")


def require_unmerged(module: Any) -> None:
    """A merged adapter is in the base weights too, which no array of the state shows."""
    for path, part in module.named_modules() if hasattr(module, "named_modules") else ():
        if _is_merged(vars(part)):
            raise ValueError(
                f"model: the adapter of {path!r} is merged into its base weights; call "
                "unmerge_adapter() first, or use the plain model from merge_and_unload() on both "
                "sides"
            )


def _is_merged(attributes: dict[str, Any]) -> bool:
    """As PEFT and loralib say it."""
    return bool(attributes.get("merged_adapters")) or attributes.get("merged") is True


def why_not_plain(tensor: Any) -> str | None:
    """Unless it holds all its numbers in ordinary memory, with the remedy."""
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        if torch.nn.parameter.is_lazy(tensor):
            return "has no shape yet; run the model once first"
        if hasattr(tensor, "device_mesh"):
            return (
                "is a DTensor, as FSDP makes, of which each rank has a part; gather the model with "
                "get_model_state_dict, as in 'A sharded model' in docs/weights.md"
            )
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return f"is a {type(tensor).__name__}; give the model as it was before it got those"
    if tensor.is_meta:
        return "is on the meta device, and has no memory; call to_empty() first"
    if tensor.layout != torch.strided or tensor.is_quantized:
        return QUANTIZED
    return None


def own_memory(module: Any) -> set[int]:
    """The addresses of its parameters and buffers."""
    if not hasattr(module, "named_modules"):
        return set()
    return {tensor.data_ptr() for tensor in (*module.parameters(), *module.buffers())}


def plain_state(module: Any) -> dict[str, Any] | None:
    """What `state_dict` would hold, in order; None unless copying into it does all of a load."""
    state: dict[str, Any] = {}
    return state if _collect(module, "", state) else None


@functools.lru_cache(maxsize=1024)
def _is_plain(kind: Any) -> bool:
    base: Any = getattr(sys.modules.get("torch"), "nn", None)
    is_module = base and issubclass(kind, base.Module) and not _inner_name(kind)
    return bool(is_module and _METHODS(kind) == _METHODS(base.Module))


def _collect(module: Any, prefix: str, state: dict[str, Any]) -> bool:
    if not (_is_plain(module.__class__) or _is_plain((module := unwrapped(module)).__class__)):
        return False
    own = vars(module)
    if "_parameters" not in own or any(_HOOKS(own)) or "state_dict" in own or _is_merged(own):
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

"""Writes docs/api.md from the docstrings: `python tests/api_reference.py`."""

import inspect
from pathlib import Path

import shmreplay
import shmreplay.ray
import shmreplay.sb3

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
CONSTRUCTED = ("Field", "Mixture", "RateLimiter", "SharedReplayBuffer")


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    kept = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(kept)}"


def members(kind):
    """Its public attributes that this library defines and documents, its own first."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("shmreplay")]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = getattr(kind, name, None)
        public = not name.startswith("_") or name == "__getitem__"
        if public and (callable(member) or isinstance(member, property)) and member.__doc__:
            yield name, member


def page():
    parts, described = (
        ["# API reference", "Generated from the docstrings. Other names are private."],
        {},
    )
    for module in (shmreplay, shmreplay.sb3, shmreplay.ray):
        for name in sorted(
            module.__all__, key=lambda name: (name != "ReplayBuffer", "Error" in name, name)
        ):
            item = getattr(module, name)
            parts.append(f"## {module.__name__}.{name}")
            if name in CONSTRUCTED or not inspect.isclass(item):
                parts.append(f"`{call(name, item)}`")
            parts.append(inspect.getdoc(item))
            shared = []
            for key, member in members(item) if inspect.isclass(item) else ():
                if described.setdefault((key, member.__doc__), name) != name:
                    shared.append(f"`{key}`")
                    continue
                parts += [
                    f"### `{key if isinstance(member, property) else call(key, member)}`",
                    inspect.getdoc(member),
                ]
            parts += [f"Also, as above: {', '.join(shared)}."] * bool(shared)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())

"""Writes docs/api.md from the docstrings: `python tests/api_reference.py`."""

import ast
import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import shmreplay
import shmreplay.ray
import shmreplay.sb3
from shmreplay._reading.windows import window

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
CONSTRUCTED = {"Collectors", "Field", "Hindsight", "Mixture", "Ragged", "RateLimiter"}
CONSTRUCTED |= {"SharedReplayBuffer"}
TYPES = """\
| Type | What to pass |
| --- | --- |
| `ArrayLike`, `Numbers` | A NumPy array, a tensor, a list or a number |
| `Value` | `Numbers`, text, bytes or a `Ragged`, or dicts and tuples of them, as the field is |
| `FieldTree` | A `Field`, a gymnasium `Space`, or dicts and tuples of them |
| `Key` | A name, or a path into nested fields: `"obs.state"` or `("obs", "state")` |
| `Where` | A dict from keys to one or more values, or a function from `Rows` to a bool for each |
| `Weight` | A number, a `Key`, or a function from `Rows` to a number for each |
| `DType` | A dtype as NumPy or torch spells it |
| `Device` | A torch device, its name or index, or `"auto"` |
| `VectorInfo` | A vector environment's `info`: a dict of arrays, or a list of dicts |
| `Model` | A torch module, or a nested dict of modules, arrays, tensors and numbers |
| `FileKeys` | A dict from our names to a dataset's, which may nest |
| `FilePath` | A string or a `pathlib.Path` |
| `Unpack[...Options]` | The keywords of the call that the text names |

`Ids` is a NumPy vector of int64, and `Pair` a tuple of two batches.
A `RingBuffer` is a `ReplayBuffer` or a `TrajectoryBuffer`. `One` is a `Batch` and `Sequences` a
`SequenceBatch`, or from a mixture their mixed kinds.

## Window keywords

These are the `**window` of every reading call. None means not given. Rows have only `fields`, and
[Episodes](episodes.md#windows) explains the others.

| Window | Keywords, with their defaults |
| --- | --- |
"""


def windows():
    def spelled(kind, field):
        is_plain = isinstance(field.default, int | float)
        name = f"**`{field.name}`**" if field.name in kind.chosen_by else f"`{field.name}`"
        return f"`{field.name}={field.default}`" if is_plain else name

    rows = [
        f"| {kind.__name__} | {', '.join(spelled(kind, f) for f in dataclasses.fields(kind))} |\n"
        for kind in sorted(window._KINDS, key=lambda kind: kind.chosen_by)
    ]
    return "".join(rows) + "\nThe keywords in bold ask for that window."


def definition(function):
    """Its syntax tree, in which types still have the names that the source gave them."""
    function = inspect.unwrap(function)
    if inspect.ismethoddescriptor(function):  # in C
        stub = ast.parse(Path(shmreplay.__file__).with_name("_core.pyi").read_text())
        for name in function.__qualname__.split("."):
            stub = next(node for node in stub.body if getattr(node, "name", "") == name)
        return stub
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def call(name, item):
    if isinstance(item, property):
        return f"{name}: {ast.unparse(definition(item.fget).returns)}"
    if inspect.isclass(item) and inspect.unwrap(item.__init__).__code__.co_filename.startswith(
        "<"
    ):  # a dataclass
        signature = re.sub(r"collections\.abc\.|typing\.", "", str(inspect.signature(item)))
        return f"{name}{signature}".removesuffix(" -> None")
    node = definition(item.__init__ if inspect.isclass(item) else item)
    arguments = re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(node.args)).replace("=", " = ")
    returns = "" if inspect.isclass(item) else f" -> {ast.unparse(node.returns)}"
    return re.sub(
        r"(: |-> )'(.*?)'", r"\1\2", f"{name}({arguments}){returns}"
    )  # forward references


def members(kind):
    """Its public attributes that this library defines and documents, its own first."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("shmreplay")]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = getattr(kind, name, None)
        public = not name.startswith("_") or name in ("__getitem__", "__call__")
        if public and (callable(member) or isinstance(member, property)) and member.__doc__:
            yield name, member


def page():
    from shmreplay import (  # too slow to import while tests are being collected
        lerobot,
        minari,
        torchrl,
    )

    parts, described = (
        [
            "# API reference",
            "Generated from the docstrings. Other names are private.",
            TYPES + windows(),
        ],
        {},
    )
    for module in (shmreplay, shmreplay.sb3, torchrl, minari, lerobot, shmreplay.ray):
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
                    f"### `{key}`",
                    f"`{call(key, member)}`",
                    inspect.getdoc(member),
                ]
            parts += [f"Also, as above: {', '.join(shared)}."] * bool(shared)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())

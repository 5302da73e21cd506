"""Giving each life random numbers of its own, from every generator that it shares with others."""

import gc
import itertools
import random
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._arguments import brief, integer

_MOST_PARTS = 64


def checked_seed(seed: Any) -> tuple[int, ...]:
    """Empty for None."""
    if not isinstance(seed, tuple | list):
        return () if seed is None else (integer("seed", seed, 0, 2**128),)
    if not 0 < len(seed) <= _MOST_PARTS:
        raise ValueError(f"seed: expected 1 to {_MOST_PARTS} whole numbers, got {brief(seed)}")
    return tuple(integer("seed", part, 0, 2**128) for part in seed)


def seed_libraries(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def all_generators() -> list[Any]:
    """Every one in this process, but for those that `gc.freeze` hides."""
    return generators_in(gc.get_objects())


def generators_in(holders: list[Any]) -> list[Any]:
    """Those that these objects refer to.

    The garbage collector tracks neither torch's generators nor a dict that has only such values.
    """
    kinds: list[type] = [np.random.BitGenerator, np.random.RandomState, random.Random]
    kinds += [sys.modules["torch"].Generator] if "torch" in sys.modules else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    near = _of_types({dict, *kinds}, gc.get_referents(*holders))
    dicts = {id(each): each for each in near if type(each) is dict and not gc.is_tracked(each)}
    return _of_types(set(kinds), near + gc.get_referents(*dicts.values()))


def _of_types(kinds: set[type], objects: list[Any]) -> list[Any]:
    """With no Python code for each, since a forked learner has millions."""
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def diverge(generators: Iterable[Any], life: Sequence[int]) -> None:
    """Reseeds each once, from its own state and `life`, so one that was seeded stays repeatable."""
    distinct = {id(each): each for each in generators}.values()
    # A `RandomState` draws from a bit generator, so their order must not be left to chance.
    for generator in sorted(distinct, key=lambda each: isinstance(each, np.random.RandomState)):
        if isinstance(generator, np.random.BitGenerator):
            state = generator.random_raw(2).tolist()
            type(generator).__init__(generator, np.random.SeedSequence(state, spawn_key=life))
        elif isinstance(generator, np.random.RandomState):
            drawn = _next_seed(generator.randint(2**62), life)
            generator.set_state(_like(generator, drawn))
        elif isinstance(generator, random.Random):
            generator.seed(_next_seed(generator.getrandbits(64), life))
        else:
            generator.manual_seed(_next_seed(generator.get_state().tolist()[:64], life))


def _next_seed(state: Any, life: Sequence[int]) -> int:
    return int(np.random.SeedSequence(state, spawn_key=life).generate_state(1, np.uint64)[0])


def _like(legacy: np.random.RandomState, seed: int) -> Any:
    """A new state for whichever algorithm it has."""
    return getattr(np.random, legacy.get_state(legacy=False)["bit_generator"])(seed).state

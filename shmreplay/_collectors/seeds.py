"""Giving each life random numbers of its own, from every generator that it shares with others."""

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


def generator_types() -> tuple[type, ...]:
    torch = [sys.modules["torch"].Generator] if "torch" in sys.modules else []
    return np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random, *torch


def diverge(generators: Iterable[Any], life: Sequence[int]) -> None:
    """Reseeds each from its own state and `life`, so one that was seeded stays repeatable."""
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            generator = generator.bit_generator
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

"""Drawing from several buffers as if they were one. Mixtures by priority and Ray's shards do."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core
from .._errors import EmptyError
from .._values.batch import first_of_pair, from_halves, halves, map_batches
from .._values.ragged import join, take_rows
from .._values.types import Array
from .at_random import Draws
from .planned import weights_of
from .windows.pairs import Pairs
from .windows.window import Window

# From a window, a number of rows and `partial`, to batches or pairs that have so many rows in all.
# The rows are drawn by their share of all the buffers' mass, which is also their probability.
DrawPieces = Callable[[Window, int, bool], list[Any]]


def _map_results(change: Callable[..., Any], results: list[Any]) -> Any:
    """As `map_batches`, for batches or for pairs."""
    sides = zip(*map(halves, results), strict=True)
    return from_halves([map_batches(change, *side) for side in sides])


def joined_in_order(results: list[Any], order: Array) -> Any:
    """One batch or pair of all these ones' rows, which `order` indexes."""
    return _map_results(lambda *arrays: take_rows(join(*arrays), order), results)


def require_one_law(draws: Draws, whose: str) -> None:
    if draws.newest:
        raise ValueError(f"{whose} takes no newest=, since its buffers' rows have no common order")
    if not draws.replace:
        raise ValueError(
            f"{whose} takes no replace=False, since each row that is drawn would change the odds "
            "of the other buffers"
        )


def draw_as_one(
    draw_pieces: DrawPieces, window: Window, draws: Draws, rng: np.random.Generator, in_turn: bool
) -> Any:
    """With `in_turn`, a batch's rows keep the order of their pieces. Pairs are always shuffled."""
    axes = (draws.batches, draws.size) if draws.batches else (draws.size,)
    size = draws.size * (draws.batches or 1)
    if isinstance(window, Pairs):
        pieces, in_turn = _gap_by_gap(draw_pieces, window, size, draws.partial, rng), False
    else:
        pieces = draw_pieces(window, size, draws.partial)
    if (found := sum(first_of_pair(piece).size for piece in pieces)) < size:
        axes = (found,)
    if in_turn and not draws.batches:
        result = _map_results(join, pieces) if pieces[1:] else pieces[0]
    else:
        order = rng.permutation(found).reshape(axes)
        result = joined_in_order(pieces, np.sort(order) if in_turn else order)
    for half in halves(result) if found else ():
        half.weights = _core.in_batch_memory(weights_of, half.probabilities, draws.beta)
    return result


def _gap_by_gap(
    draw_pieces: DrawPieces, window: Pairs, size: int, partial: bool, rng: np.random.Generator
) -> list[Any]:
    """As in one buffer, the gaps come first. Each buffer's odds then depend on the gap."""
    least, pieces = window.min_gap, []
    gaps = rng.integers(least, window.max_gap + 1, size)
    while len(gaps):
        gap = int(gaps.min())
        later, with_gap = gaps[gaps > gap], dataclasses.replace(window, min_gap=gap, max_gap=gap)
        try:
            pieces += draw_pieces(with_gap, len(gaps) - len(later), partial and gap == least)
            gaps = later
        except EmptyError:
            if gap == least:
                raise
            gaps = rng.integers(least, gap, len(gaps))  # nothing spans a longer one either
    return pieces

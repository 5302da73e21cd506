"""Reading finished episodes from their first step to their last, as `add_episode` takes them."""

from collections.abc import Iterator
from operator import itemgetter

import numpy as np

from .._ring.plan import Plan
from .._ring.steps import StepLayout, stacked
from .._sampling.sampler import Sampler
from .._values.batch import Batch
from .._values.types import Array
from .episode_map import EpisodeMap


def whole_episodes(sampler: Sampler, layout: StepLayout) -> Iterator[Batch]:
    plan, stack = Plan.of_rows(layout), layout.frame_stack
    for ids in EpisodeMap(sampler.reader).whole_episodes(stack):
        rows = sampler.reader.read(plan, ids)
        if (rows.ids < 0).any():
            continue  # evicted since the map was made
        steps = sampler.with_probabilities(rows.map(itemgetter(slice(stack, None))))
        count = layout.observation_arrays
        values = plan.nest(_observations(layout, rows.outputs[:count]) + steps.outputs[count:])
        values["truncated"][-1] |= not values["terminated"][-1]
        yield Batch(values, steps.ids, steps.weights, steps.probabilities)


def _observations(layout: StepLayout, frames: list[Array]) -> list[Array]:
    """T + 1 of them, from the frames of an episode's opening rows and its T steps."""
    if (stack := layout.frame_stack) == 1:
        return frames
    spans = np.arange(len(frames[0]) - stack + 1)[:, None] + np.arange(stack)
    return [
        array[stacked(spans, stack, count)]
        for array, count in zip(frames, layout.observation_frames(), strict=True)
    ]

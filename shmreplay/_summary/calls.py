"""The calls that look at all that a buffer or a selection holds, each written once."""

from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import ArrayLike

from .._reading.calls import Stored
from .._reading.whole_episodes import whole_episodes
from .._ring.steps import StepLayout, needs_episodes
from .._values.batch import Batch
from .._values.nesting import Key, as_keys
from .._values.tensors import usable_device
from .._values.types import Device, Ids
from .episodes import episode_table
from .statistics import statistics_of


class Listed(Stored):
    def ids(self) -> Ids:
        """The id of each row or step that `len` counts, oldest first."""
        return self._source.all_ids()

    def statistics(self, key: Key, quantiles: ArrayLike = ()) -> Any:
        """A dict of this field's count, mean, std, min, max and quantiles, over all of `ids()`.

        They have the field's shape, less an image's height and width, and the quantiles a leading
        axis. A key that has several fields gives a tree of such dicts, with None for text. Beyond
        32 MiB of values, the quantiles are those of a random sample of at least 10,000.
        """
        return statistics_of(self._source, key, quantiles)


class ListedSteps(Listed):
    def episodes(
        self,
        *,
        newest: int | None = None,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
    ) -> Iterator[Batch]:
        """Each finished episode that is stored whole, oldest first.

        An episode has T + 1 rows of obs and T of everything else, as `add_episode` takes it.
        `newest=N` gives only the N that finished last, and `fields` names the only keys to copy.
        """
        layout, among = self._layout_of_steps("episodes"), self._chosen_ids()
        device = usable_device(device)
        episodes = whole_episodes(self, self._source.ring, layout, newest, as_keys(fields), among)
        return episodes if device is None else (episode.to(device) for episode in episodes)

    def episode_table(self) -> Batch:
        """A row for each episode: first, length, return, finished, terminated and whole.

        `first` is the id of its first stored step, and the oldest comes first. Unless it is
        `whole`, earlier steps have been evicted, and its length and return are those of the rest.
        """
        self._layout_of_steps("episode_table")
        return episode_table(self._source.ring, self._chosen_ids())

    def _layout_of_steps(self, call: str) -> StepLayout:
        if not isinstance(layout := self._source.ring.layout, StepLayout):
            raise needs_episodes(f"{call}()")
        return layout

    def _chosen_ids(self) -> Ids | None:
        """The steps whose episodes count; None for all."""
        return None

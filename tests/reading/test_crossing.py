"""Any source, any window, any call and any destination. Ray's part is in adapters/ray_cases.py."""

import dataclasses

import numpy as np
import pytest
from crossing import BUFFER, CALLS, LOCAL, PAGE, WINDOWS, cross, gap_for, page, subject_for
from support import assert_same, numbers

from shmreplay import Batch, Field, Mixture, TrajectoryBuffer
from shmreplay._arguments import integer
from shmreplay._reading.by_id import ListedRows
from shmreplay._reading.calls import Stored
from shmreplay._reading.source import RingSource
from shmreplay._reading.windows import WindowKeywords, window
from shmreplay._reading.windows.transitions import Transitions

KEYWORDS = {*WindowKeywords.__annotations__, "length", "min_gap", "max_gap"}


@pytest.mark.parametrize("kind", WINDOWS)
@pytest.mark.parametrize("source", LOCAL)
def test_each_call_and_destination_gives_the_models_windows(source, kind):
    with subject_for(source, kind) as subject:
        cross(source, subject, kind)


def test_the_manuals_table_is_the_one_that_is_tested():
    assert PAGE.read_text() == page(), "run tests/crossing.py"


def every_call(kind):
    for source in LOCAL:
        with subject_for(source, kind) as subject:
            for call, function in CALLS.items():
                if not gap_for(call, source):
                    yield lambda f=function, s=subject.source, **keywords: f(s, **keywords)


MISTAKES = [
    ({"lenght": 3}, TypeError, "takes no 'lenght'; did you mean 'length'"),
    ({"lenght": None}, TypeError, "takes no 'lenght'"),
    ({"n_step": 0}, ValueError, "n_step: expected 1 to"),
    ({"n_step": True}, TypeError, "n_step: expected a whole number"),
    ({"length": 0}, ValueError, "length: expected 1 to"),
    ({"length": 3, "n_step": 2}, ValueError, "length= takes no n_step="),
    ({"length": 3, "gamma": 0.5}, ValueError, "length= takes no gamma="),
    ({"length": 3, "min_gap": 1, "max_gap": 2}, ValueError, "takes no length="),
    ({"length": 3, "pad": "zeros"}, ValueError, "'edge' or 'terminated'"),
    ({"length": 3, "joined": True, "same_episode": False}, ValueError, "takes no joined=True"),
    ({"length": 3, "pad": "terminated", "same_episode": False}, ValueError, "takes no pad"),
    ({"length": 3, "joined": True, "fields": ["next_obs"]}, ValueError, "no 'next_obs'"),
    ({"joined": True}, ValueError, "joined= needs length="),
    ({"same_episode": False}, ValueError, "needs min_gap= or length="),
    ({"min_gap": 1}, TypeError, "both min_gap= and max_gap="),
    ({"min_gap": 3, "max_gap": 2}, ValueError, "max_gap: expected 3 to"),
    ({"future": 1}, ValueError, "future: expected a number between 0 and 1"),
    ({"offsets": {"acton": [0]}}, ValueError, "did you mean 'action'"),
    ({"fields": ["rewards"]}, ValueError, "did you mean 'reward'"),
]


def test_a_mistake_gets_one_message_from_every_call():
    messages = [set() for _ in MISTAKES]
    for read in every_call("transitions"):
        read(n_step=1)  # so that True would find this window, if it were taken for 1
        for seen, (keywords, error, words) in zip(messages, MISTAKES, strict=True):
            with pytest.raises(error, match=words) as caught:
                read(**keywords)
            seen.add(str(caught.value))
    assert [len(seen) for seen in messages] == [1] * len(MISTAKES)


@pytest.mark.parametrize("kind", ["rows", "transitions", "joined sequences", "pairs"])
def test_none_means_not_given_in_every_call(kind):
    def shapes(results):
        first = results[0][0] if kind == "pairs" else results[0]
        return [(key, np.shape(value)[first.ids.ndim :]) for key, value in first.items()]

    nothing, given = dict.fromkeys(KEYWORDS), WINDOWS[kind].keywords
    for read in every_call(kind):
        assert shapes(read(**nothing | given)) == shapes(read(**given))


def test_the_types_name_every_windows_keywords():
    names = {field.name for kind in window._KINDS for field in dataclasses.fields(kind)}
    assert names == KEYWORDS


def test_a_keyword_that_changes_in_place_gives_a_new_window():
    with subject_for(BUFFER, "transitions") as subject:
        fields, offsets, length = ["action"], {"action": [0]}, np.array(1)
        for size in 1, 2:
            batch = subject.source.sample(1, fields=fields, offsets=offsets)
            assert len(batch) == size and batch["action"].shape == (1, size)
            assert subject.source.sample(1, length=length)["action"].shape == (1, size)
            fields.append("reward"), offsets["action"].append(1)
            length += 1


def test_a_new_window_is_one_class_and_every_call_takes_it(monkeypatch):
    monkeypatch.setattr(window, "_KINDS", list(window._KINDS))

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class History(window.Window):
        chosen_by = ("history",)

        history: int = window.keyword(None, lambda name, given: integer(name, given, 1))

        def planned(self, kept):
            offsets = (("action", range(1 - self.history, 1)),)
            return Transitions(offsets=offsets, fields=self.fields).planned(kept)

    for read in every_call("transitions"):
        batch = read(history=3)[0]
        assert_same(batch["action"][..., -1], batch["memory"])
        assert batch["action"].shape == (*batch.ids.shape, 3)


def test_a_new_source_is_one_class_and_gets_every_call_window_and_destination(closing):
    class EvenIds(RingSource):
        def ids(self, planned):
            ids = super().ids(planned)
            return ids[ids % 2 == 0]

        def random_rows(self, planned, size, draws):
            ids = np.random.default_rng(self.core.random()).choice(self.ids(planned), size)
            return ListedRows(self.ring, planned, size, ids, False)

    class Even(Stored):
        def __init__(self, buffer):
            self._source = EvenIds(buffer._source.ring)

    steps = closing(TrajectoryBuffer.create(Field(), Field(), 99))
    steps.add_episode(range(21), range(1, 21), np.zeros(20), terminated=True)
    even = Even(steps)
    assert sorted(Batch.concatenate(even.epoch(3, length=4)).ids) == list(range(2, 18, 2))
    for batch in (
        even.sample(9, n_step=2, device="cpu"),
        even.sample(9, length=3, out=even.sample(9, length=3)),
        next(closing(even.loader(9, min_gap=1, max_gap=2)))[0],
        Mixture([(even, 1)]).sample(9, future="final"),
    ):
        assert (batch.ids % 2 == 0).all() and (
            batch["action"].reshape(9, -1)[:, 0] == batch.ids
        ).all()
    rows = Even(closing(numbers(9, 9)))
    assert set(Mixture([rows], by="priority").sample(200)["x"]) == {0, 2, 4, 6, 8}

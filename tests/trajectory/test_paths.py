"""Paths into nested fields, in `fields=`, `offsets=` and `first_only=`."""

import numpy as np
import pytest
from support import assert_same

from shmreplay import Field, Hindsight, Mixture, ReplayBuffer, SharedQueue, TrajectoryBuffer

OBS = {"arm.state": Field(), "arm": {"state": Field(), "pair": (Field(), Field())}}
TIMES = np.arange(11.0)


@pytest.fixture
def buffer():
    with TrajectoryBuffer.create(OBS, Field(), 32, extras={"note": {"a": Field()}}) as buffer:
        obs = {"arm.state": TIMES, "arm": {"state": -TIMES, "pair": (2 * TIMES, 3 * TIMES)}}
        buffer.add_episode(obs, TIMES[:-1], TIMES[:-1], terminated=True, note={"a": TIMES[:-1]})
        yield buffer


def test_a_key_with_dots_comes_first_and_a_tuple_reaches_the_other(buffer):
    paths = ["obs.arm.state", ("next_obs", "arm", "state"), "obs.arm.pair.1", "action"]
    batch = buffer.get([3], fields=paths)
    expected = {"obs": {"arm.state": [2], "arm": {"pair": {1: [6]}}}}
    assert_same(batch, expected | {"next_obs": {"arm": {"state": [-3]}}, "action": [2]})
    assert_same(buffer.get([3], fields=["obs.arm.pair.0", "obs"]), buffer.get([3], fields="obs"))
    first = buffer.sample(4, fields=paths, device="cpu")
    assert buffer.sample(4, fields=paths, out=first) is first


def test_offsets_and_first_only_take_them(buffer):
    batch = buffer.get([1], offsets={"obs.arm.state": [-1, 1], ("note", "a"): range(9, 11)})
    assert_same((batch["obs"]["arm.state"], batch["next_obs"]["arm.state"]), ([[0, 1]], [[0, 2]]))
    assert_same((batch["obs"]["arm"]["state"], batch["note"]["a"]), ([0], [[9, 9]]))
    masks = {"obs.arm.state": [[False, True]], "next_obs.arm.state": [[True, True]]}
    assert_same(batch["mask"], masks | {("note", "a"): [[True, False]]})
    assert buffer.sample(2, offsets={"action": [0]}, batches=3)["mask"]["action"].shape == (3, 2, 1)
    batch = buffer.get([3], length=2, first_only=["obs.arm", "obs.arm.pair"], same_episode=False)
    assert_same(batch["obs"], {"arm.state": [[2, 3]], "arm": {"state": [-2], "pair": ([4], [6])}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["arm.state"]}, "there is no 'arm.state'; did you mean 'obs.arm.state'"),
        ({"fields": [("obs", "leg")]}, "there is no"),
        ({"fields": [["obs", "arm"]]}, "names or paths"),
        ({"offsets": {"next_obs": [0]}}, "offsets: there is no 'next_obs'"),
        ({"offsets": {"obs": [0], "obs.arm": [1]}}, "overlaps"),
        ({"offsets": {"action": []}}, "expected 1 to"),
        ({"offsets": {"action": range(10**12)}}, "offsets of 'action'"),
        ({"offsets": {"action": [0.5]}}, "offsets of 'action'"),
        ({"offsets": {"action": 5}}, "a list of steps"),
        ({"offsets": [0, 1]}, "expected a dict"),
        ({"offsets": {"action": [0]}, "hindsight": Hindsight(max)}, "no offsets"),
    ],
)
def test_paths_that_lead_nowhere_or_overlap_are_refused(options, message, buffer):
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.sample(2, **options)


def test_a_mixture_needs_agreement_only_on_the_parts_that_it_reads(buffer):
    with TrajectoryBuffer.create({"arm.state": Field(), "leg": Field()}, Field(), 32) as other:
        other.add_episode({"arm.state": TIMES, "leg": TIMES}, TIMES[1:], TIMES[1:], terminated=True)
        options = {"offsets": {"action": range(3)}, "fields": ["obs.arm.state", "action", "mask"]}
        for mixture in Mixture([(buffer, 1), (other, 1)]), Mixture([buffer, other], by="priority"):
            batch = mixture.sample(8, **options)
            assert batch["action"].shape == batch["mask"]["action"].shape == (8, 3)
            for fields in ["next_obs"], ["obs.leg"], [("obs", "arm")], None:
                with pytest.raises(ValueError, match="sample the others with fields="):
                    mixture.sample(8, fields=fields)


def test_hindsight_relabels_the_parts_that_are_shown():
    def reward(achieved, desired, infos):
        return np.array([info["note"]["b"] for info in infos])

    goals = dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Field())
    extras = {"note": {"a": Field(), "b": Field()}}
    with TrajectoryBuffer.create(goals, Field(), 32, extras=extras) as buffer:
        note = {"a": TIMES[1:], "b": -TIMES[1:]}
        buffer.add_episode(
            dict.fromkeys(goals, TIMES), TIMES[1:], TIMES[1:], terminated=False, note=note
        )
        fields = ["obs.desired_goal", "next_obs.observation", "note.a", "reward"]
        (batch,) = buffer.epoch(
            10, hindsight=Hindsight(reward, share=1, future="final"), fields=fields
        )
    times = batch["next_obs"]["observation"]
    expected = {"obs": {"desired_goal": [10] * 10}, "next_obs": {"observation": times}}
    assert_same(batch, expected | {"note": {"a": times}, "reward": -times})


def test_rows_views_and_queues_take_them():
    values = {"arm.state": [1], "arm": {"state": [2], "pair": ([3], [4])}}
    with ReplayBuffer.create(OBS, 4) as rows, SharedQueue.create(OBS, 4) as queue:
        rows.extend(**values), queue.extend(**values)
        options = {"fields": [("arm", "state")]}
        with rows.view(1, **options) as view:
            for batch in view, rows.sample(1, **options), queue.take(1, **options):
                assert_same(batch, {"arm": {"state": [2]}})

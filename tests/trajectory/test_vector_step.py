"""The core's one-call vector step, beside the long way that lists and odd infos take."""

import numpy as np
import pytest
from support import assert_same

from shmreplay import Field, TrajectoryBuffer
from shmreplay._ring.steps import INDEX
from shmreplay._ring.write import Links
from shmreplay._shm.waiting import Deadline

LANES = 40
OBS = {"x": Field(3, store_as="float16"), "n": Field((), "int64")}


def observations(rng):
    return {"x": rng.integers(99, size=(LANES, 3)) / 1, "n": rng.integers(99, size=LANES)}


def steps(mode, count, endings=0.1):
    rng = np.random.default_rng(0)
    for _ in range(count):
        terminated, truncated = rng.random((2, LANES)) < endings
        finals, last = np.full(LANES, None), observations(rng)
        for lane in np.flatnonzero(terminated | truncated):
            finals[lane] = {key: array[lane] for key, array in last.items()}
        info = {"final_obs": finals} if mode == "SameStep" else {}
        yield rng.random(LANES), observations(rng), rng.random(LANES), terminated, truncated, info


def recorded(mode, prepare, endings=0.1):
    with TrajectoryBuffer.create(OBS, Field(), 5000, alpha=1) as buffer:
        writer = buffer.vector_writer(LANES, autoreset_mode=mode)
        prepare(writer)
        writer.reset(observations(np.random.default_rng(1)))
        ids = np.array([writer.step(*s, priority=1 + s[0]) for s in steps(mode, 30, endings)])
        writer.close()
        buffer.check()
        batch = buffer.get(ids[ids >= 0], n_step=2)
        return ids >= 0, dict(batch), batch.probabilities.round(7)


def without_the_core(writer):
    writer._try_step = lambda *arguments: None


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("endings", [0.1, 0.003], ids=["in every step", "in a few steps"])
def test_both_ways_store_the_same(mode, endings):
    def without_python(writer):
        writer._step_in_parts = None

    assert_same(recorded(mode, without_python, endings), recorded(mode, without_the_core, endings))


def test_a_bad_final_observation_stores_nothing():
    with TrajectoryBuffer.create(OBS, Field(), 500) as buffer:
        writer = buffer.vector_writer(LANES, autoreset_mode="SameStep")
        writer.reset(observations(np.random.default_rng(1)))
        *result, info = next(steps("SameStep", 1))
        before, lane = result[1]["x"].copy(), np.flatnonzero(result[3])[-1]
        for bad, error in [(None, "final_obs"), ({"x": [1, 2], "n": 0}, "expected shape")]:
            info["final_obs"][lane] = bad
            with pytest.raises(ValueError, match=error):
                writer.step(*result, info)
        assert len(buffer) == 0 and (result[1]["x"] == before).all()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("done", [0, 7, LANES])
def test_a_step_that_ran_out_of_slots_is_finished_the_long_way(mode, done):
    """The core stops after some lanes only if every slot is taken, so here it is given fewer."""

    def cut_short(writer):
        rows = writer._rows.steps

        def try_step(values, extras, priorities, info):
            ids, arrays = np.empty(LANES, np.int64), writer._convert(rows.schema, values, extras)
            if mode == "SameStep":
                arrays[:2] = writer._final(arrays[:2], values[3] | values[4], info)
            links = Links(writer._state, np.arange(done))
            part = [array[:done] for array in arrays]
            ids[:done] = rows.write_arrays(part, priorities[:done], Deadline(None), links)
            ids[writer._state[:, INDEX] == 0] = -1
            return ids, done

        writer._try_step = try_step

    assert_same(recorded(mode, cut_short), recorded(mode, without_the_core))

"""A vector writer's step, beside one `Writer` for each environment."""

import numpy as np
import pytest
from support import assert_same

from shmreplay import Field, TrajectoryBuffer
from shmreplay._values.nesting import map_tree

LANES, STACK = 40, 3


class Environments:
    """Each frame is a new number. `x` is a stack of them, or just one, and `n` the newest."""

    def __init__(self, mode, stacked, endings):
        self.mode, self.stacked, self.endings = mode, stacked, endings
        self.rng, self.ended = np.random.default_rng(0), np.zeros(LANES, bool)
        self.frames = self.fresh()

    def fresh(self):
        return self.rng.integers(999, size=(LANES, STACK)) / 1

    def obs(self):
        x = self.frames[:, :, None].repeat(2, -1)
        return {"x": x if self.stacked else x[:, -1], "n": self.frames[:, -1].astype(int)}

    def step(self):
        """Returns `step`'s arguments, and the observations that the steps led to."""
        restarted = self.ended & (self.mode == "NextStep")
        moved = np.append(self.frames[:, 1:], self.fresh()[:, :1], 1)
        self.frames = np.where(restarted[:, None], self.fresh(), moved)
        terminated, truncated = (self.rng.random((2, LANES)) < self.endings) & ~restarted
        self.ended, led_to, finals = terminated | truncated, self.obs(), np.full(LANES, None)
        if self.mode == "SameStep":
            for lane in np.flatnonzero(self.ended):
                finals[lane] = of_lane(led_to, lane)
            self.frames = np.where(self.ended[:, None], self.fresh(), self.frames)
        action, reward = self.rng.random((2, LANES))
        return (action, self.obs(), reward, terminated, truncated, {"final_obs": finals}), led_to


def of_lane(values, lane):
    return map_tree(lambda array: array[lane], values)


def episodes(stacked, compress=None, capacity=9000):
    x = Field((STACK, 2) if stacked else 2, store_as="float16", compress=compress)
    stacks = {"x": STACK} if stacked else 1
    observation = {"x": x, "n": Field((), "int64")}
    return TrajectoryBuffer.create(observation, Field(), capacity, frame_stack=stacks, alpha=1)


def as_lists(step):
    """What the core does not take, so that Python converts it."""
    *values, info = step
    infos = [{"final_obs": final} for final in info["final_obs"]]
    return *(map_tree(lambda array: array.astype(object), value) for value in values), infos


def stored(buffer, ids):
    buffer.check()
    batch = buffer.get(ids, n_step=2, partial=True)
    return dict(batch), batch.probabilities.round(7), buffer._ring.span().end


def one_by_one(envs, steps):
    with episodes(envs.stacked) as buffer:
        writers, ids = [buffer.writer() for _ in range(LANES)], []
        for lane, writer in enumerate(writers):
            writer.reset(of_lane(envs.obs(), lane))
        for _ in range(steps):
            resets = envs.ended & (envs.mode == "NextStep")
            (action, obs, *outcome, _), led_to = envs.step()
            for lane, writer in enumerate(writers):
                if not resets[lane]:
                    values = of_lane((action, led_to, *outcome), lane)
                    ids.append(writer.step(*values, priority=1 + action[lane]))
                if resets[lane] or (envs.mode == "SameStep" and envs.ended[lane]):
                    writer.reset(of_lane(obs, lane))
        return stored(buffer, ids)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("stacked", [False, True], ids=["frames", "stacks"])
@pytest.mark.parametrize("endings", [0.1, 0.003], ids=["in every step", "in a few steps"])
def test_a_vector_step_stores_what_single_writers_do(mode, stacked, endings):
    expected = one_by_one(Environments(mode, stacked, endings), 30)
    for compress, spelling in (None, tuple), (None, as_lists), ("lz4", tuple):
        envs, ids = Environments(mode, stacked, endings), []
        with episodes(stacked, compress) as buffer:
            writer = buffer.vector_writer(LANES, autoreset_mode=mode)
            writer.reset(envs.obs())
            for step, _ in (envs.step() for _ in range(30)):
                ids += writer.step(*spelling(step), priority=1 + step[0]).tolist()
            assert_same(stored(buffer, [i for i in ids if i >= 0]), expected)


def test_a_bad_final_observation_stores_nothing():
    envs = Environments("SameStep", False, 0.1)
    with episodes(False) as buffer:
        writer = buffer.vector_writer(LANES, autoreset_mode="SameStep")
        writer.reset(envs.obs())
        (*result, info), _ = envs.step()
        before, lane = result[1]["x"].copy(), np.flatnonzero(result[3])[-1]
        for bad, error in [(None, "final_obs"), ({"x": [1, 2, 3], "n": 0}, "expected shape")]:
            info["final_obs"][lane] = bad
            with pytest.raises(ValueError, match=error):
                writer.step(*result, info)
        assert len(buffer) == 0 and (result[1]["x"] == before).all()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_step_that_runs_out_of_room_goes_on_where_it_was(mode, monkeypatch):
    """The store grows a page at a time, and so in the middle of steps and of their openings."""
    monkeypatch.setattr("shmreplay._ring.room._LEAST_STEP", 0)
    noise = np.random.default_rng(0).integers(256, size=(999, 3000), dtype=np.uint8)
    field, envs = Field((STACK, 3000), "uint8", compress="lz4"), Environments(mode, True, 0.2)

    def images(obs):
        return None if obs is None else noise[obs["x"][..., 0].astype(int)]

    with TrajectoryBuffer.create(field, Field(), 3000, frame_stack=STACK) as buffer:
        writer, rows = buffer.vector_writer(LANES, autoreset_mode=mode), STACK * LANES
        writer.reset(before := images(envs.obs()))
        for (action, obs, *outcome, info), led_to in (envs.step() for _ in range(20)):
            for lane, final in enumerate(info["final_obs"]):
                info["final_obs"][lane] = images(final)
            ids = writer.step(action, images(obs), *outcome, info)
            batch = buffer.get(ids[ids >= 0])
            assert_same(batch["obs"], before[ids >= 0])
            assert_same(batch["next_obs"], images(led_to)[ids >= 0])
            restarts = envs.ended.sum() if mode == "SameStep" else (ids < 0).sum()
            before, rows = images(obs), rows + (ids >= 0).sum() + STACK * restarts
        assert buffer._ring.span().end == rows

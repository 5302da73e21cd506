"""TensorDicts and JAX arrays as values, and batches through torch's DataLoader."""

import copy

import numpy as np
import pytest
import torch
from support import assert_same, numbers, python
from torch.utils.data import DataLoader

from shmreplay import Field, Mixture, ReplayBuffer, SharedQueue, SharedWeights, TrajectoryBuffer

FIELDS = {"obs": {"x": Field(2), "pair": (Field(), Field())}, "reward": Field()}
ROWS = {
    "obs": {"x": np.arange(12.0).reshape(6, 2), "pair": (np.arange(6.0), -np.arange(6.0))},
    "reward": np.arange(6.0),
}


@pytest.mark.parametrize("kind", [ReplayBuffer, SharedQueue])
def test_a_whole_row_as_one_dict_gets_a_hint(kind):
    for fields, rows in [(FIELDS, ROWS), ({"obs": FIELDS["obs"]}, {"obs": ROWS["obs"]})]:
        with kind.create(fields, 8) as target:
            with pytest.raises(TypeError, match=r"extend\(\*\*values\)"):
                target.extend(rows)
            with pytest.raises(TypeError, match=r"add\(\*\*values\)"):
                target.add(rows)
            assert len(target) == 0


def test_a_dict_that_is_the_first_field_needs_none():
    with ReplayBuffer.create({"obs": {"obs": Field()}}, 8) as buffer:
        buffer.extend({"obs": range(3)})
        assert buffer[:]["obs"]["obs"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_batch_keeps_its_ids_and_weights_through_a_data_loader(device, workers):
    with ReplayBuffer.create(FIELDS, 8, alpha=1) as buffer:
        buffer.extend(**ROWS, priority=np.arange(1, 7))
        sent = buffer.sample(5, device=device)
    (batch,) = DataLoader([sent], batch_size=None, num_workers=workers, timeout=60 * workers)
    assert_same(batch.to(None), sent.to(None))
    for name in ("ids", "weights", "probabilities"):
        assert torch.equal(getattr(batch, name), torch.as_tensor(getattr(sent, name)))
    assert isinstance(batch["obs"]["pair"][0], torch.Tensor)
    assert (
        isinstance(sent["reward"], np.ndarray) == isinstance(sent.ids, np.ndarray) != bool(device)
    )


def test_sequences_and_mixtures_keep_their_other_attributes():
    with TrajectoryBuffer.create(Field(), Field(), 9) as buffer:
        buffer.add_episode(range(7), range(6), range(6), terminated=True)
        sent = Mixture([(buffer, 1)]).sample_sequences(4, 2)
    (batch,) = DataLoader([sent], batch_size=None)
    assert batch.step_ids.tolist() == sent.step_ids.tolist() and batch.source.tolist() == [0] * 4


def test_changing_a_batchs_entries_changes_neither_a_copy_nor_the_buffer():
    with numbers(4, 4) as buffer:
        batch = buffer[:]
        before = copy.copy(batch)
        batch["y"] = batch.pop("x") * 2
        assert_same(batch.take([1]), {"y": [2]})
        assert_same(before, buffer[:])
        with pytest.raises(ValueError, match="out: expected a batch of x"):
            buffer.sample(4, out=batch)


@pytest.mark.slow
def test_tensordicts_are_values():
    python("""
        import torch
        from tensordict import TensorDict
        from shmreplay import Field, ReplayBuffer, RolloutBuffer, TrajectoryBuffer

        x = torch.arange(12.0).reshape(6, 2)
        rows = TensorDict({"obs": {"x": x, "deep": {"y": -x}}, "reward": x[:, 0]}, [6])
        fields = Field.like(rows[0])

        def same(batch, expected):
            return (TensorDict(dict(batch), expected.shape) == expected).all()

        buffer = ReplayBuffer.create(fields, 8)
        buffer.extend(**rows[:5])
        buffer.add(**rows[5])
        assert same(buffer[:].to("cpu"), rows)
        buffer.update([0, 1], obs=rows["obs"][4:].select("deep"))
        assert buffer[:2]["obs"]["deep"]["y"].tolist() == (-x[4:]).tolist()
        for wrong, words in [
            (lambda: buffer.extend(rows), "extend(**values)"),
            (lambda: buffer.extend(**rows.exclude(("obs", "x"))), "'obs.x' is missing"),
            (lambda: buffer.extend(**rows.clone().set(("obs", "z"), x)), "unknown field 'obs.z'"),
        ]:
            try:
                raise AssertionError(wrong())
            except TypeError as error:
                assert words in str(error), error

        episodes = TrajectoryBuffer.create(fields["obs"], Field(), 40)
        episodes.add_episode(rows["obs"], range(5), range(5), terminated=True)
        writer = episodes.writer()
        writer.reset(rows["obs"][0])
        for step in range(1, 6):
            writer.step(0, rows["obs"][step], 0, step == 5, False)
        assert [same(e["obs"], rows["obs"]) for e in episodes.episodes(device="cpu")] == [True] * 2
        lanes = episodes.vector_writer(3, autoreset_mode="NextStep")
        lanes.reset(rows["obs"][:3])
        ids = lanes.step([0] * 3, rows["obs"][3:], [0] * 3, [False] * 3, [False] * 3)
        assert same(episodes.get(ids, device="cpu")["next_obs"], rows["obs"][3:])
    """)


@pytest.mark.slow
def test_jax_arrays_are_values_priorities_ids_and_weights():
    python("""
        import jax.numpy as jnp
        import numpy as np
        from shmreplay import Field, ReplayBuffer, SharedWeights

        for dtype in (jnp.float32, jnp.bfloat16):
            x = jnp.arange(12, dtype=dtype).reshape(6, 2)
            fields = {"x": Field.like(x[0]), "y": Field((), store_as=jnp.bfloat16)}
            buffer = ReplayBuffer.create(fields, 8, alpha=1, eps=0)
            buffer.extend(x[:5], x[:5, 1], priority=x[:5, 1])
            buffer.add(x[5], x[5, 1], priority=x[5, 1])
            buffer.update_priorities(jnp.arange(2), x[::-1, 1][4:])
            batch = buffer.get(jnp.arange(6))
            assert batch["x"].tolist() == x.tolist() and batch["y"].tolist() == x[:, 1].tolist()
            assert np.allclose(batch.probabilities * 36, [3, 1, 5, 7, 9, 11])
            weights = SharedWeights.create({"w": x})
            weights.publish({"w": x + 1})
            assert weights.read()["w"].tolist() == (x + 1).tolist()
    """)


def test_jaxs_bfloat16_weights_stay_so():
    jnp = pytest.importorskip("jax.numpy")
    with SharedWeights.create({"w": jnp.full(1000, 1.5, jnp.bfloat16)}) as weights:
        assert weights._layout.slot_bytes == 2048 and (weights.read()["w"] == 1.5).all()

"""Run by test_interchange.py."""

import jax
import numpy as np
import pytest
from support import assert_same, numbers

from shmreplay import (
    MixedSequences,
    Mixture,
    Ragged,
)
from shmreplay._values.batch import arrays_of


def test_a_batch_passes_through_jit_with_its_order_ids_and_weights(varied):
    batch = Mixture([(varied, 1)]).sample_sequences(4, 2)
    doubled = jax.jit(lambda batch: jax.tree.map(lambda x: x + x, batch))(batch)
    assert type(doubled) is MixedSequences and list(doubled) == list(batch)
    assert type(doubled["words"]) is Ragged
    for ours, theirs in zip(arrays_of(batch), arrays_of(doubled), strict=True):
        assert_same(np.asarray(theirs), ours + ours)
    assert (
        jax.device_put(batch).take([1]).to_arrow()["words"] == batch.take([1]).to_arrow()["words"]
    )
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(batch)]
    assert {"['obs']['desired_goal']", "['words'].offsets", ".weights", ".source"} <= set(paths)
    assert "reward 8" in repr(jax.tree.map(lambda x: x.size, batch))


def test_jit_compiles_once_and_scans_over_batches(varied):
    traced = []

    @jax.jit
    def total(batches):
        traced.append(repr(batches))
        return jax.lax.scan(lambda s, b: (s + (b["reward"] * b.weights).sum(), None), 0.0, batches)[
            0
        ]

    for _ in range(3):
        batches = varied.sample(4, batches=3, fields=["reward"])
        assert total(batches) == pytest.approx((batches["reward"] * batches.weights).sum())
    assert traced == ["<Batch of 3: reward float32[3, 4]>"]


def test_ids_that_jax_has_narrowed_are_refused_once_they_could_be_wrong(monkeypatch):
    with numbers(8, 8, alpha=1) as buffer:
        mixture = Mixture([(buffer, 1)])
        batch, mixed = jax.device_put((buffer.sample(4), mixture.sample(4)))
        assert buffer.update_priorities(batch, np.ones(4)) == 4
        monkeypatch.setattr(buffer._ring, "end", lambda: 2**31 + 1)
        for call in (
            lambda: buffer.update_priorities(batch, 1),
            lambda: mixture.update_priorities(mixed, 1),
            lambda: buffer.get(batch.ids),
            lambda: buffer.update(batch.ids, x=[0] * 4),
        ):
            with pytest.raises(TypeError, match="outgrown int32"):
                call()

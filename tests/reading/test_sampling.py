import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from cores import build
from support import NUMBER, assert_distributed, numbers, python, slow

from shmreplay import EmptyError, Field, ReplayBuffer


@pytest.mark.parametrize("count", [60, 100, 250])
def test_uniform_draws_cover_the_stored_rows_evenly(count):
    with numbers(100, count, seed=0) as buffer:
        batch = buffer.sample(50_000)
    assert_distributed(batch["x"], np.arange(count) >= count - 100)
    assert (batch.weights == 1).all() and np.allclose(batch.probabilities, 1 / min(count, 100))


@pytest.mark.parametrize("capacity", [10, 300, 5000])
def test_frequencies_follow_the_priorities(capacity):
    priorities = np.random.default_rng(0).uniform(0.5, 10, capacity) * (np.arange(capacity) % 7 > 0)
    with numbers(capacity, capacity, alpha=0.6, eps=0, seed=0) as buffer:
        buffer.update_priorities(np.arange(capacity), priorities)
        assert_distributed(buffer.sample(400_000).ids, priorities**0.6)


@pytest.mark.parametrize("priorities", [[1, 2, 3, 4], slow([1e12, 1, 2, 3]), None])
def test_without_replacement_is_successive_drawing(priorities):
    masses = np.array(priorities or [1] * 4, float)
    subsets = list(itertools.combinations(range(4), 2))
    chances = [
        sum(masses[a] * masses[b] / (masses.sum() - masses[a]) for a, b in (s, s[::-1]))
        for s in subsets
    ]
    with ReplayBuffer.create(NUMBER, 4, alpha=priorities and 1, seed=0) as buffer:
        buffer.extend(range(4), priority=priorities)
        drawn = [
            subsets.index(tuple(sorted(buffer.sample(2, replace=False).ids))) for _ in range(5000)
        ]
    assert_distributed(drawn, np.where(np.divide(chances, sum(chances)) < 1e-9, 0, chances))


@pytest.mark.parametrize("alpha", [None, 1])
def test_without_replacement_can_take_every_row(alpha):
    with numbers(3000, 3000, alpha=alpha, eps=0) as buffer:
        if alpha:
            buffer.update_priorities(np.arange(3000), np.geomspace(1e-30, 1e30, 3000))
        assert sorted(buffer.sample(3000, replace=False)["x"]) == list(range(3000))


def test_too_few_rows_raise_at_once_unless_partial():
    with numbers(8) as buffer:
        with pytest.raises(EmptyError, match="empty"):
            buffer.sample(1)
        assert buffer.sample(4, partial=True)["x"].shape == (0,)
        buffer.extend([5, 6, 7])
        with pytest.raises(EmptyError, match="asked for 4, and only 3"):
            buffer.sample(4, replace=False)
        assert sorted(buffer.sample(4, replace=False, partial=True)["x"]) == [5, 6, 7]
        assert buffer.sample(4).size == 4


def test_a_mass_of_zero_is_never_drawn_and_a_tiny_one_is():
    with numbers(4, 4, alpha=1, eps=0) as buffer:
        buffer.update_priorities(range(4), 0)
        with pytest.raises(EmptyError, match="priority 0"):
            buffer.sample(1)
        buffer.update_priorities(2, 1e-300)
        assert set(buffer.sample(50).ids) == {2}


@pytest.mark.parametrize("bad", [[1, np.nan], [1, np.inf], [1, -1], [1, 1e300], [1], [1, 2, 3]])
def test_a_bad_priority_changes_none(bad):
    with numbers(2, 2, alpha=1) as buffer:
        buffer.update_priorities([0, 1], [3, 1])
        with pytest.raises(ValueError, match="priority"):
            buffer.update_priorities([0, 1], bad)
        np.testing.assert_allclose(buffer[:].probabilities, [0.75, 0.25], rtol=1e-5)


def test_priorities_come_as_learners_have_them():
    with numbers(2, 2, alpha=1) as buffer:
        errors = torch.tensor([[-1.0], [3.0]], requires_grad=True)
        assert buffer.update_priorities(torch.tensor([0, 1]), errors.abs()) == 2
        np.testing.assert_allclose(buffer[:].probabilities, [0.25, 0.75], rtol=1e-5)
        with pytest.raises(TypeError, match="ids: expected integers"):
            buffer.update_priorities(errors, [0, 1])
        with pytest.raises(ValueError, match="ids"):
            buffer.update_priorities([0, -2], [1, 1])


def test_a_uniform_buffer_refuses_priorities_rather_than_losing_them():
    with numbers(2, 2) as buffer:
        with pytest.raises(ValueError, match="alpha"):
            buffer.update_priorities([0], [1])
        with pytest.raises(ValueError, match="alpha"):
            buffer.add(1, priority=1.0)


def test_stale_priorities_are_dropped_and_counted():
    with numbers(4, 4, alpha=1) as buffer:
        first = buffer.sample(4)
        buffer.extend(range(4))
        buffer.sample(4)
        assert buffer.update_priorities(first.ids, [9] * 4) == 0
        assert buffer.update_priorities([4 + 4 * 2**32], [9]) == 0  # the same lap, modulo 2**32
        assert buffer.stats()["stale_updates"] == 5
        np.testing.assert_allclose(buffer[:].probabilities, 0.25)


def test_an_old_outlier_stops_being_the_default():
    with numbers(3, alpha=1, eps=0) as buffer:
        buffer.add(0, priority=1000)
        buffer.sample(1)
        buffer.add(1)
        buffer.extend([2, 3], priority=2)
        buffer.sample(1)
        np.testing.assert_allclose(buffer[:].probabilities * 1004, [1000, 2, 2], rtol=1e-5)
        buffer.add(4)
        np.testing.assert_allclose(buffer[:].probabilities, 1 / 3)


def test_the_tree_does_not_drift():
    rng, priorities = np.random.default_rng(0), np.ones(2048)
    with numbers(4096, 2048, alpha=1, eps=0, seed=0) as buffer:
        for _ in range(1000):
            ids, values = rng.integers(0, 2048, 100), 10 ** rng.uniform(-8, 8, 100)
            buffer.update_priorities(ids, values)
            priorities[ids] = values
            assert buffer.sample(16).ids.max() < 2048
        np.testing.assert_allclose(
            buffer[:].probabilities, priorities / priorities.sum(), rtol=1e-5
        )
        buffer.update_priorities(np.arange(2048), 1e-8)
        np.testing.assert_allclose(buffer.sample(64).probabilities, 1 / 2048, rtol=1e-6)
        buffer.check()


@pytest.mark.parametrize("alpha", [None, 0.6])
@pytest.mark.parametrize("capacity", [1, 3, 16, 17, 4096, 4097, 65537])
def test_first_and_last_rows_are_both_drawn(capacity, alpha):
    with numbers(capacity, capacity, alpha=alpha, seed=0) as buffer:
        drawn = buffer.sample(20 * capacity).ids
        assert (drawn.min(), drawn.max()) == (0, capacity - 1)


@pytest.mark.parametrize("device", ["cpu", "auto", torch.device("cpu")])
def test_a_device_gives_tensors_throughout(device):
    with numbers(8, 8, alpha=1) as buffer:
        batch = buffer.sample(4, device=device)
    assert torch.equal(batch["x"], batch.ids) and batch.weights.dtype == torch.float32


@pytest.mark.parametrize("device", [None, "cpu"])
def test_out_is_refilled_in_place(device):
    with numbers(100, 100) as buffer:
        batch = buffer.sample(50, device=device)
        array, before = batch["x"], batch.ids.tolist()
        assert buffer.sample(50, out=batch) is batch
        assert array.tolist() == batch.ids.tolist() != before
        with pytest.raises(ValueError, match="out: expected an array"):
            buffer.sample(49, out=batch)
        buffer.clear()
        with pytest.raises(EmptyError):
            buffer.sample(50, out=batch)
        assert array.tolist() == batch.ids.tolist()
        buffer.add(7)
        assert buffer.sample(50, out=batch, replace=False, partial=True)["x"].tolist() == [7]


def test_out_must_be_a_batch_of_this_kind():
    with numbers(8, 8) as buffer, ReplayBuffer.create({"x": Field()}, 8) as other:
        other.add(1)
        with pytest.raises(ValueError, match="int64"):
            buffer.sample(1, out=other.sample(1))
        with pytest.raises(TypeError, match="out"):
            buffer.sample(1, out={"x": np.zeros(1, int)})
        with buffer.view(1, device="cpu") as view, pytest.raises(ValueError, match="view"):
            buffer.sample(1, out=view)


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ({"batch_size": None}, TypeError),
        ({"batch_size": 0}, ValueError),
        ({"beta": -1}, ValueError),
        ({"device": "gpu"}, ValueError),
        ({"timeout": "1"}, TypeError),
    ],
)
def test_a_bad_argument_is_named(option, error):
    with numbers(8, 8) as buffer, pytest.raises(error, match=next(iter(option))):
        buffer.sample(**{"batch_size": 1, **option})


def test_a_seed_repeats_and_copies_differ_and_global_state_is_untouched():
    def global_state():
        numpy_state = np.random.get_state()[1].tolist()  # noqa: NPY002
        return random.getstate(), numpy_state, torch.get_rng_state().tolist()

    before = global_state()
    with numbers(1000, 1000, seed=3) as buffer:
        handles = [buffer, ReplayBuffer.attach(buffer.name, seed=3)]
        handles += [pickle.loads(pickle.dumps(buffer)) for _ in range(2)]
        draws = [tuple(handle.sample(20).ids) for handle in handles]
    assert draws[0] == draws[1] and len(set(draws)) == 3
    assert global_state() == before


@pytest.mark.slow
def test_the_portable_and_the_vector_code_draw_the_same(tmp_path):
    code = """
        import numpy, shmreplay
        buffer = shmreplay.ReplayBuffer.create({"x": shmreplay.Field()}, 70_000, alpha=0.6, seed=0)
        priorities = numpy.random.default_rng(0).lognormal(0, 5, 70_000)
        buffer.extend(numpy.zeros(70_000), priority=priorities)
        batch = buffer.sample(5000)
        print(batch.ids.tolist(), batch.probabilities.tolist())
    """
    assert python(code).stdout == python(code, env=build(tmp_path, "-DSHMREPLAY_NO_AVX2")).stdout


def test_the_default_mass_is_never_zero():
    with ReplayBuffer.create(NUMBER, 600, alpha=1, eps=0, seed=0) as buffer:
        buffer.add(0, priority=0)
        buffer.sample(1, partial=True)
        buffer.extend(range(1, 501))
        assert_distributed(buffer.sample(20_000)["x"], np.arange(501) > 0)


@pytest.mark.parametrize("option", ["replace", "partial"])
def test_a_flag_is_true_or_false_and_nothing_like_it(option):
    with numbers(8, 8) as buffer:
        for good in (0, 1, np.True_):
            assert buffer.sample(2, **{option: good}).size == 2
        with pytest.raises(TypeError, match=f"{option}: expected True or False"):
            buffer.sample(2, **{option: "no"})
        with pytest.raises(TypeError, match="partial"):
            buffer.get([0], partial="no")


@pytest.mark.slow
def test_the_tree_reads_its_leaves_only_after_a_fence(tmp_path):
    """No x86 processor shows a store late, so this core makes one at the last moment it may."""
    hook = "void (*at_fence)(void);\n"
    hook += "#define fence_after_locked_instruction() if (at_fence) at_fence()\n"
    edit = "csrc/ring/tree.c", "/* Recomputes these blocks", f"{hook}/* Recomputes these blocks"
    code = """
        import ctypes, numpy, shmreplay
        buffer = shmreplay.ReplayBuffer.create({"x": shmreplay.Field()}, 4, alpha=1, eps=0)
        buffer.extend([0] * 4, priority=[1, 1, 1, 3])
        words = buffer._segment.body().view(numpy.float32)
        def late_store():
            words[words == -3] = -5  # a given mass has the sign bit; its dirty bit is set already
        core = ctypes.CDLL(shmreplay._core.__file__)
        callback = ctypes.CFUNCTYPE(None)(late_store)
        address = ctypes.cast(callback, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(core, "at_fence").value = address
        print(buffer._core.total_mass())
    """
    assert python(code, env=build(tmp_path, edits=[edit])).stdout == "8.0\n"


@pytest.mark.parametrize("power", np.float32([0, 0.3, 0.6, 1, 2.5]).tolist())
def test_masses_and_weights_are_as_exact_as_float32(power):
    priorities = 10 ** np.random.default_rng(0).uniform(-3, 3, 600)
    priorities[300] = 1e-13  # which the quick way does not take
    with numbers(600, 600, alpha=power, eps=0) as buffer:
        buffer.update_priorities(np.arange(600), priorities)
        shares = priorities**power / (priorities**power).sum()
        np.testing.assert_allclose(buffer[:].probabilities, shares, rtol=2e-7, atol=1e-44)
        batch = buffer.sample(300, beta=power)
    shares = batch.probabilities.astype(float)
    np.testing.assert_allclose(batch.weights, (shares.min() / shares) ** power, rtol=1e-7)

import pickle

import numpy as np
import pytest
from support import assert_distributed, assert_of_any_length, assert_same, numbers, of_any_lengths

from shmreplay import (
    Batch,
    EmptyError,
    Field,
    MixedBatch,
    Mixture,
    ReplayBuffer,
    SequenceBatch,
    TrajectoryBuffer,
)
from shmreplay._values.batch import first_of_pair


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_mixture_draws_fixed_counts_and_routes_priorities_back(device, tmp_path):
    with (
        numbers(4, 4, alpha=1, seed=0) as online,
        numbers(9, path=tmp_path / "history", seed=0) as history,
    ):
        history.extend(range(100, 109))
        mixture = Mixture([(online, 3), (history, 1), (history, 0)])
        assert next(mixture.loader(4, device=device)).source.tolist() == [0, 0, 0, 1]
        batch = mixture.sample(400, device=device)
        assert (batch["x"] == batch.ids + 100 * batch.source).all() and batch.source.sum() == 100
        np.testing.assert_allclose(batch.probabilities[[0, -1]], [0.75 / 4, 0.25 / 9], rtol=1e-5)
        with pytest.raises(ValueError, match="priority"):
            mixture.update_priorities(batch, [1] * 399 + [np.nan])
        assert mixture.update_priorities(batch, batch["x"] + 1) == 300
        drawn = np.asarray(mixture.sample(20_000, device=device)["x"])
        assert_distributed(drawn[:15_000], [1, 2, 3, 4])


def test_a_mixtures_fields_must_agree_though_not_in_order():
    a, b = Field(), Field((2,))
    with (
        ReplayBuffer.create({"a": a, "b": b}, 2) as one,
        ReplayBuffer.create({"b": b, "a": a}, 2) as other,
        numbers(2) as third,
    ):
        one.add(a=1, b=[2, 2])
        other.add(a=3, b=[4, 4])
        assert Mixture([(one, 1), (other, 1)]).sample(2)["a"].tolist() == [1, 3]
        with pytest.raises(ValueError, match="field 'a'"):
            Mixture([(one, 1), (third, 1)])
        for parts, error in [
            ([], TypeError),
            ([one], TypeError),
            ([(one, -1)], ValueError),
            ([(one, 0)], ValueError),
        ]:
            with pytest.raises(error, match="share"):
                Mixture(parts)


@pytest.fixture
def episodes(closing):
    """A mixture of two buffers, whose observations count up from 0 and from 100."""
    buffers = []
    for start, alpha in (0, 1), (100, None):
        buffers.append(closing(TrajectoryBuffer.create(Field(), Field(), 20, alpha=alpha, seed=0)))
        buffers[-1].add_episode(np.arange(10) + start, range(9), np.ones(9), terminated=True)
    return Mixture(zip(buffers, (3, 1), strict=True))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_mixture_samples_sequences(episodes, device):
    batch = episodes.sample_sequences(4000, 3, burn_in=1, stride=2, device=device)
    assert batch.source.tolist() == [0] * 3000 + [1] * 1000
    first = np.asarray(batch["obs"][:, 1] - 100 * batch.source, int)
    assert_same(batch["action"][:, 1:], first[:, None] + np.arange(3))
    assert_same(batch["mask"][:, 0], first > 0)
    assert_distributed(first, [1, 0, 1, 0, 1, 0, 1])
    assert episodes.update_priorities(batch, 2) == 3000


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_mixture_samples_pairs(episodes, device):
    first, second = episodes.sample_pairs(4000, 1, 3, device=device)
    assert first.source.tolist() == second.source.tolist() == [0] * 3000 + [1] * 1000
    assert_distributed(np.asarray(second["obs"] - first["obs"], int), [0, 1, 1, 1])
    assert_same(second.ids - first.ids, second["obs"] - first["obs"])
    for batch in first, second:
        np.testing.assert_allclose(batch.probabilities[[0, -1]], [0.75 / 9, 0.25 / 9], rtol=1e-5)


def test_a_mixtures_loader_takes_each_kind_of_window(episodes):
    assert next(episodes.loader(4, n_step=2))["obs"].shape == (4,)
    assert next(episodes.loader(4, length=5))["obs"].shape == (4, 5)
    first, second = next(episodes.loader(4, min_gap=2, max_gap=2))
    assert (second["obs"] == first["obs"] + 2).all()


def test_a_mixed_batch_keeps_its_sources(episodes):
    batch = episodes.sample(8)
    again = Batch.concatenate([batch.take(batch.source == 1), batch.take([0])]).to("cpu")
    assert again.source.tolist() == [1, 1, 0]
    assert episodes.update_priorities(again, [1, 2, 3]) == 1


def test_a_mixture_of_rows_has_no_windows():
    with numbers(2, 2) as rows, pytest.raises(TypeError, match="needs episodes"):
        Mixture([(rows, 1)]).sample_sequences(2, 2)


@pytest.mark.parametrize("batches", [None, 500])
def test_a_share_is_rounded_at_random_so_that_it_is_right_on_average(batches, closing):
    shares = np.array([1 / 256, 0.3, 0.7 - 1 / 256])
    buffers = [closing(numbers(50, 50, seed=0)) for _ in shares]
    for source, buffer in enumerate(buffers):
        buffer.update(range(50), x=np.arange(50) + 100 * source)
    mixture = Mixture(zip(buffers, shares, strict=True))
    drawn = [
        mixture.sample(32, batches=batches, replace=False) for _ in range(2000 // (batches or 1))
    ]
    x, ids, source = (
        np.reshape([get(batch) for batch in drawn], (2000, 32))
        for get in (lambda b: b["x"], lambda b: b.ids, lambda b: b.source)
    )
    assert (x == ids + 100 * source).all() and all(len(set(row)) == 32 for row in x)
    for part, exact in enumerate(32 * shares):
        extra = (source == part).sum(1) - int(exact)
        assert_distributed(extra, [1 - exact % 1, exact % 1])
        assert abs(np.corrcoef(extra[1:], extra[:-1])[0, 1]) < 0.1


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("batches", [None, 3])
def test_each_part_carries_its_share_of_the_weight(batches, device):
    with numbers(99, alpha=1, eps=0) as online, numbers(9, 9) as demos:
        online.extend(range(1, 100), priority=np.arange(1, 100))
        mixture = Mixture([(online, 3), (demos, 1)])
        batch = mixture.sample(64, beta=1, batches=batches, device=device).to(None)
    weights = batch.weights.reshape(-1, 64)
    np.testing.assert_allclose(weights[:, :48].sum(1) / weights.sum(1), 0.75, rtol=1e-5)
    np.testing.assert_allclose(weights.max(1), 1, rtol=1e-6)
    corrected = (weights * batch["x"].reshape(-1, 64))[:, :48]  # within the part, by 1 / priority
    np.testing.assert_allclose(corrected / corrected[:, :1], 1, rtol=1e-5)


@pytest.mark.parametrize("alpha", [None, 0.5])
@pytest.mark.parametrize("batches", [None, 100])
def test_by_priority_it_draws_as_one_buffer_of_all_the_rows_would(alpha, batches, closing):
    priorities = np.arange(1, 13) ** 3
    buffers = [closing(numbers(9, alpha=alpha, eps=0, seed=0)) for _ in range(3)]
    for buffer, rows in zip(buffers, np.split(np.arange(12), [3]), strict=False):  # one is empty
        buffer.extend(rows, priority=alpha and priorities[rows])
    masses, mixture = priorities ** (alpha or 0), Mixture(buffers, by="priority")
    batch = mixture.sample(20_000 // (batches or 1), batches=batches, beta=0.7)
    assert_distributed(batch["x"], masses)
    np.testing.assert_allclose(batch.probabilities, masses[batch["x"]] / masses.sum(), rtol=1e-5)
    weights = masses[batch["x"]] ** -0.7
    np.testing.assert_allclose(batch.weights, weights / weights.max(-1, keepdims=True), rtol=1e-5)
    assert mixture.update_priorities(batch, 1) == (20_000 if alpha else 0)


@pytest.mark.parametrize("short_episodes", [10, 1000], ids=["by trials", "by a scan"])
def test_steps_that_have_no_window_do_not_count_for_their_buffer(short_episodes, closing):
    buffers = [closing(TrajectoryBuffer.create(Field(), Field(), 9999, seed=0)) for _ in range(2)]
    for first, buffer in zip((0, 8), buffers, strict=True):
        buffer.add_episode(first + np.arange(9), np.zeros(8), np.zeros(8), terminated=True)
    for _ in range(short_episodes):
        buffers[1].add_episode(np.zeros(4), np.zeros(3), np.zeros(3), terminated=True)
    mixture = Mixture(buffers, by="priority")
    batch = mixture.sample_sequences(3000, 4, stride=2)
    assert_distributed(batch["obs"][:, 0].astype(int), [1, 0, 1, 0, 1, 0, 0, 0] * 2)
    with pytest.raises(EmptyError, match="longest episode has 8 steps"):
        mixture.sample_sequences(1, 9)


def test_by_priority_refuses_what_has_no_such_law():
    with numbers(2, 2) as uniform, numbers(2, 2, alpha=1) as prioritized:
        for parts, error in ([uniform, prioritized], ValueError), ([(uniform, 1)], TypeError):
            with pytest.raises(error, match="by='priority'"):
                Mixture(parts, by="priority")
        for option in {"replace": False}, {"newest": 1}:
            with pytest.raises(ValueError, match="by='priority' takes no"):
                Mixture([uniform], by="priority").sample(1, **option)
        with pytest.raises(ValueError, match="by: expected"):
            Mixture([uniform], by="size")


@pytest.mark.parametrize("device", [None, "cpu"])
def test_values_of_any_length_are_mixed_and_loaded(device):
    with of_any_lengths(40, 40, alpha=1) as first, of_any_lengths(9, 9) as second:
        mixture = Mixture([(first, 1), (second, 1)])
        assert_of_any_length(mixture.sample(33, device=device))
        assert mixture.sample(4, batches=3, device=device)["group"].shape == (3, 4, 2, None)
        for source in first, mixture:
            with source.loader(8, device=device, workers=2) as loader:
                assert_of_any_length(next(loader))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_priorities_are_updated_by_a_batch_and_never_by_bare_ids(device):
    with numbers(4, 4, alpha=1, eps=0) as first, numbers(4, 4, alpha=1, eps=0) as second:
        batch = first.get([1, 2], device=device)
        assert first.update_priorities(batch, [2, 3]) == 2
        assert first[:].probabilities * 7 == pytest.approx([1, 2, 3, 1])
        mixture = Mixture([(first, 1), (second, 1)])
        batch = mixture.sample(8, replace=False, device=device)
        assert mixture.update_priorities(batch, batch["x"] * batch.source + 1) == 8
        assert first[:].probabilities * 4 == pytest.approx([1, 1, 1, 1])
        assert second[:].probabilities * 10 == pytest.approx([1, 2, 3, 4])
        assert mixture.update_priorities(batch.to("cpu").take([0, 7]), 1) == 2
        with pytest.raises(TypeError, match="pass the batch"):
            mixture.update_priorities(batch.ids, 1)
        with pytest.raises(TypeError, match="its mixture"):
            first.update_priorities(batch, 1)


def test_rows_with_no_obs_are_mixed_by_fields_and_empty_ones_give_a_partial_batch():
    with numbers(4, alpha=1) as first, numbers(4, alpha=1) as second:
        for mixture in Mixture([first, second], by="priority"), Mixture([(first, 1), (second, 1)]):
            assert mixture.sample(2, fields=["x"], partial=True).size == 0
            with pytest.raises(EmptyError):
                mixture.sample(2)


@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.parametrize("stack", [1, 4])
@pytest.mark.parametrize(
    "window",
    [
        {},
        {"length": 2},
        {"length": 2, "same_episode": False},
        {"future": 0.9},
        {"min_gap": 1, "max_gap": 1},
    ],
    ids=str,
)
def test_by_priority_short_episodes_count_by_their_windows_as_long_ones_do(
    closing, alpha, stack, window
):
    buffers, options = [], {"frame_stack": stack, "alpha": alpha, "seed": 0}
    for length in 2, 200:
        buffer = closing(TrajectoryBuffer.create(Field(stack), Field(), 2000, **options))
        for _ in range(400 // length):
            zeros = np.zeros(length)
            buffer.add_episode(np.zeros((length + 1, stack)), zeros, zeros, terminated=True)
        buffers.append(buffer)
    mixed, *alone = (
        first_of_pair(source.sample(10_000, **window))
        for source in (Mixture(buffers, by="priority"), *buffers)
    )
    assert_distributed(mixed.source, [len(set(batch.ids)) for batch in alone])


def test_by_priority_pairs_have_the_gaps_and_steps_that_one_buffer_would_give(closing):
    lengths = 3, 7  # only the second spans a gap above 2
    buffers = [closing(TrajectoryBuffer.create(Field(), Field(), 99, seed=0)) for _ in lengths]
    for buffer, first, length in zip(buffers, (0, 3), lengths, strict=True):
        buffer.add_episode(
            first + np.arange(length + 1), [0] * length, [0] * length, terminated=True
        )
    first, second = Mixture(buffers, by="priority").sample(4000, batches=2, min_gap=1, max_gap=999)
    spans = np.array([2, 1, 0, 6, 5, 4, 3, 2, 1, 0])[:, None] >= np.arange(1, 7)
    gaps = (second["obs"] - first["obs"]).astype(int)
    assert_distributed(6 * first["obs"].astype(int) + gaps - 1, (spans / spans.sum(0)).ravel())
    assert abs(gaps[0].mean() - gaps[1].mean()) < 0.2 and (first.source == second.source).all()


def test_a_mixed_batch_of_sequences_is_a_sequence_batch(episodes):
    batch = episodes.sample(8, length=3)
    for each in batch, pickle.loads(pickle.dumps(batch)), batch.take([0, 7]).to("cpu"):
        assert isinstance(each, SequenceBatch) and isinstance(each, MixedBatch)
        assert each.step_ids.shape == (each.size, 3) and each.source[-1] == 1


def test_keys_keep_the_first_buffers_order_when_it_gives_no_row(closing):
    one = closing(ReplayBuffer.create({"a": Field(), "b": Field()}, 2))
    other = closing(ReplayBuffer.create({"b": Field(), "a": Field()}, 2))
    other.add(a=3, b=4)
    for mixture in Mixture([(one, 0), (other, 1)]), Mixture([one, other], by="priority"):
        assert [values.tolist() for values in mixture.sample(1).values()] == [[3], [4]]


def test_a_mixtures_sample_that_fails_counts_no_row_and_leaves_out_alone():
    with numbers(4, 4) as first, numbers(4, 4) as second:
        mixture = Mixture([(first, 1), (second, 1)])
        (out := mixture.sample(4))["x"][:] = -1
        with pytest.raises(ValueError, match=r"out: expected an array of int64 \(6,\)"):
            mixture.sample(6, out=out)
        second.clear()
        with pytest.raises(EmptyError):
            mixture.sample(4, out=out)
        assert first.stats()["sampled"] == 2 and (out["x"] == -1).all()


@pytest.mark.parametrize("window", [{}, {"length": 2}, {"min_gap": 1, "max_gap": 2}])
def test_a_buffer_and_a_mixture_do_not_refill_each_others_batches(window, episodes):
    buffer = episodes._buffers[0]
    for ours, theirs in (buffer, episodes), (episodes, buffer):
        with pytest.raises(ValueError, match="out: expected a.* Mixed"):
            ours.sample(4, out=theirs.sample(4, **window), **window)

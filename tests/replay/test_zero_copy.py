import gc

import numpy as np
import pytest
from support import PATIENCE, assert_distributed, assert_same, blocked, dead, die, finish, numbers

from shmreplay import EmptyError, Field, ReplayBuffer


def test_arrays_tensors_and_views_are_the_segment(start):
    with numbers(8, 4) as buffer:
        array, tensor = buffer.arrays()["x"], buffer.tensors()["x"]
        finish(start(buffer.add, 77))
        assert array[4] == tensor[4] == 77
        tensor[0] = 5
        assert buffer[0]["x"] == 5
        for device in (None, "cpu"):
            with buffer.view(3, device=device) as view:
                assert np.shares_memory(np.asarray(view["x"]), array)
        with pytest.raises(ValueError):
            array.flags.writeable = True


@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 1, 4), (2, 0)])
def test_every_number_of_a_field_with_axes_is_in_its_place(shape):
    values = np.arange(4 * np.prod(shape)).reshape(4, *shape)
    with ReplayBuffer.create({"x": Field(shape, "int16")}, 4) as buffer:
        buffer.extend(values)
        assert_same(buffer.arrays()["x"], values)
        assert_same(buffer.tensors()["x"], values)
        for device in (None, "cpu"):
            with buffer.view(2, device=device) as view:
                assert_same(view["x"], values[np.asarray(view.ids)])


def test_arrays_outlive_the_handle():
    buffer = numbers(100_000, 100_000)
    array, tensor = buffer.arrays()["x"], buffer.tensors()["x"]
    buffer.close()
    del buffer
    gc.collect()
    assert array.tolist() == tensor.tolist() == list(range(100_000))


def test_a_draw_chooses_as_sample_does_and_knows_what_changed():
    with numbers(8, 12, alpha=1, seed=0) as buffer:
        buffer.update_priorities(range(4, 12), range(1, 9))
        draw = buffer.draw(20_000, beta=1)
        assert_distributed(draw.ids - 4, range(1, 9))
        np.testing.assert_allclose(draw.weights, 1 / (draw.ids - 3), rtol=1e-5)
        assert (buffer.arrays()["x"][draw.slots] == draw.ids).all()
        with buffer.view(4):
            assert draw.intact().all()
        buffer.add(0)
        buffer.update([9], x=[9])
        assert (draw.intact() == ~np.isin(draw.ids, [4, 9])).all()


def test_writers_step_over_a_view_and_age_stays_id_order(start):
    with numbers(16, 16) as buffer:
        with buffer.view(5) as view:
            held = view.ids.tolist()
            finish(start(buffer.extend, np.full(100, -1)))
            with pytest.raises(TimeoutError, match="a view holds"):
                buffer.update(held, x=[0] * 5, timeout=0)
            assert view["x"].tolist() == held == buffer[:5]["x"].tolist()
            assert set(held) <= set(buffer.sample(1000).ids)
            buffer.check()
        assert len(buffer) == 16 and buffer[0].ids == held[0]
        buffer.extend(np.full(16, -2))
        assert (buffer[:]["x"] == -2).all()


@pytest.mark.parametrize("compress", [None, "lz4"])
def test_an_update_waits_for_held_rows_and_the_last_value_of_an_id_wins(compress):
    fields = {"x": Field(), "y": Field(compress=compress, ratio=compress and 1)}
    with ReplayBuffer.create(fields, 200) as buffer:
        ids = np.tile(buffer.extend(np.zeros(16), np.zeros(16)), 2)
        with buffer.view(5) as view:
            updating = blocked(buffer.update, ids, x=np.arange(32), y=np.arange(32))
            assert not view["x"].any()
        updating.result(60)
        assert buffer[:]["x"].tolist() == buffer[:]["y"].tolist() == [*range(16, 32)]


def test_an_update_does_not_wait_for_the_view_of_a_killed_process(start):
    def die_in_a_view():
        with buffer.view(5):
            die()

    with numbers(16, 16) as buffer:
        dead(start(die_in_a_view))
        assert buffer.update(range(16), x=range(16), timeout=0) == 16


def test_an_update_does_not_wait_for_ever_for_its_own_threads_view(monkeypatch):
    monkeypatch.setattr("shmreplay._ring.update.PATIENCE", 0.01)
    with numbers(16, 16) as buffer, buffer.view(5):
        with pytest.raises(TimeoutError, match="leave this thread's view"):
            buffer.update(range(16), x=range(100, 116))
        assert buffer[:]["x"].tolist() == list(range(16))


def test_views_are_neighbours_from_every_place():
    with numbers(16, 22, seed=0) as buffer:
        firsts = []
        for _ in range(1000):
            with buffer.view(4) as view:
                assert (np.diff(view["x"]) == 1).all()
                firsts.append(view.ids[0])
    assert_distributed(firsts, [6 <= first <= 12 or 16 <= first <= 18 for first in range(22)])


def test_at_most_half_the_ring_is_held():
    def view_one(handle):
        with handle.view(1) as view:
            return view.size

    with numbers(8, 8) as buffer, ReplayBuffer.attach(buffer.name) as other:
        with pytest.raises(ValueError, match="half"), buffer.view(5):
            pass
        with buffer.view(4):
            with pytest.raises(ValueError, match="half"):
                view_one(buffer)
            with pytest.raises(TimeoutError), other.view(1, timeout=0.05):
                pass
            waiting = blocked(view_one, other)
        assert waiting.result(PATIENCE) == 1


def test_a_view_needs_enough_rows_on_the_cpu():
    with numbers(8, 2) as buffer:
        with pytest.raises(EmptyError), buffer.view(3):
            pass
        with pytest.raises(ValueError, match="host memory"), buffer.view(1, device="cuda"):
            pass


def test_a_view_is_released_by_an_exception_and_by_close():
    with numbers(4, 4) as buffer:
        with pytest.raises(KeyError), buffer.view(2) as view:
            view["nothing"]
        guest = ReplayBuffer.attach(buffer.name)
        with guest.view(2):
            guest.close()
            assert buffer.extend(range(4)).tolist() == [4, 5, 6, 7]
        buffer.check()


def test_clear_hides_held_rows_without_changing_them():
    with numbers(4, 4, alpha=1) as buffer, buffer.view(2) as view:
        buffer.clear()
        buffer.extend([7] * 4)
        assert view["x"].tolist() == view.ids.tolist()
        assert len(buffer) == 2 and set(buffer.sample(50)["x"]) == {7}
        buffer.check()


def test_a_view_never_joins_rows_from_either_side_of_a_gap():
    for seed in range(8):
        with numbers(8, 8, seed=seed) as buffer:
            with buffer.view(1):
                buffer.extend(range(10))
            for _ in range(100):
                with buffer.view(2) as view:
                    assert view.ids[1] == view.ids[0] + 1


def test_a_view_does_not_wait_for_a_run_that_gaps_have_broken():
    refused = 0
    for seed in range(20):
        with numbers(8, 8, seed=seed) as buffer:
            with buffer.view(1), buffer.view(1), buffer.view(1):
                buffer.extend(range(5))
            slots = buffer[:].ids[np.argsort(buffer[:].ids % 8)]
            if any((np.diff(slots[at : at + 4]) == 1).all() for at in range(5)):
                with buffer.view(4, timeout=0) as view:
                    assert (np.diff(view.ids) == 1).all()
            else:
                refused += 1
                with pytest.raises(EmptyError, match="no 4 neighbouring rows"):
                    buffer.view(4, timeout=1).__enter__()
    assert 0 < refused < 20

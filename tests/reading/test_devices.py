"""Both ways onto a device. The CPU stands in for one, and CUDA is used too where there is one."""

import gc
import io
import time

import numpy as np
import pytest
import torch
from support import assert_same, eventually, numbers
from workers import lap, tagged

from shmreplay import Field, Mixture, ReplayBuffer, TrajectoryBuffer
from shmreplay._reading import gpu_gather, gpu_memory
from shmreplay._values.batch import arrays_of
from shmreplay._values.field import DTYPES
from shmreplay._values.nesting import map_tree

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr("shmreplay._reading.destinations.GATHERING_DEVICES", (request.param,))
    return request.param


@pytest.fixture(params=["direct", "copied"])
def way(request, monkeypatch):
    monkeypatch.setattr(
        "shmreplay._reading.gpu_gather.DIRECT_BYTES", 0 if request.param == "direct" else 2**60
    )
    return request.param


def on_host(batch):
    def array(tensor):
        return tensor if isinstance(tensor, np.ndarray) else tensor.cpu().numpy()

    return map_tree(
        array, {**batch, "ids": batch.ids, "w": batch.weights, "p": batch.probabilities}
    )


def assert_agree(buffer, device, sample):
    """Handles with one seed draw the same windows, whichever way they are read."""
    with (
        type(buffer).attach(buffer.name, seed=1) as one,
        type(buffer).attach(buffer.name, seed=1) as other,
    ):
        found, expected = sample(one, device), sample(other, None)
    for tensors, arrays in zip(found, expected, strict=True):
        assert tensors.ids.device.type == device
        assert_same(on_host(tensors), on_host(arrays))
        assert (
            not hasattr(arrays, "step_ids") or tensors.step_ids.tolist() == arrays.step_ids.tolist()
        )
        assert [t.cpu().numpy().dtype for t in arrays_of(tensors)] == [
            a.dtype for a in arrays_of(arrays)
        ]


@pytest.mark.parametrize("compress", [None, "lz4"])
def test_rows_of_every_dtype_arrive_as_on_the_host(compress, device, way):
    fields = {dtype: Field((3,), dtype) for dtype in DTYPES} | {
        "narrow": Field(store_as="float16", compress=compress, ratio=compress and 1),
        "brain": Field(store_as="bfloat16", compress=compress, ratio=compress and 1),
    }
    rng = np.random.default_rng(0)
    with ReplayBuffer.create(fields, 50, alpha=1) as buffer:
        buffer.extend(
            *rng.integers(0, 2, (len(DTYPES), 70, 3)), *rng.random((2, 70)), priority=rng.random(70)
        )
        assert_agree(
            buffer,
            device,
            lambda b, d: [
                b.sample(1, device=d),
                b.sample(32, device=d),
                b.sample(99, replace=False, partial=True, device=d),
            ],
        )
        assert buffer.stats()["sampled"] == 2 * 83


def test_windows_arrive_as_on_the_host(device, way):
    observation, extras = {"image": Field((3, 5), "uint8")}, {"h": Field((2,))}
    frames = np.random.default_rng(0).integers(1, 255, (9, 5))
    with TrajectoryBuffer.create(
        observation, Field(), 50, extras=extras, frame_stack=3, alpha=1
    ) as buffer:
        for steps in (6, 1, 4):
            stacks = frames[np.arange(steps + 1)[:, None] + np.arange(3)]
            buffer.add_episode(
                {"image": stacks},
                range(steps),
                range(steps),
                terminated=steps == 4,
                h=frames[:steps, :2],
            )
        assert_agree(
            buffer,
            device,
            lambda b, d: [
                b.sample(20, n_step=3, device=d),
                b.sample_sequences(20, 3, burn_in=2, pad=True, first_only="h", device=d),
                *b.sample_pairs(20, 1, 2, device=d),
                b.sample(20, future="uniform", newest=8, device=d),
                b.sample(5, future=0.5, fields=["gap"], device=d),
                b.sample(5, batches=3, replace=False, fields=["next_obs"], device=d),
                b.sample_sequences(20, 2, same_episode=False, batches=2, device=d),
            ],
        )


def test_rows_that_change_under_the_device_are_replaced(device, monkeypatch):
    monkeypatch.setattr("shmreplay._reading.gpu_gather.DIRECT_BYTES", 0)
    send = gpu_memory.Bus.send

    def overwrite_then_send(bus, arrays):
        if len(buffer) == buffer.stats()["added"]:
            buffer.extend(range(40, 60), priority=range(40, 60))
        return send(bus, arrays)

    monkeypatch.setattr(gpu_memory.Bus, "send", overwrite_then_send)
    with numbers(40, 40, alpha=1) as buffer:
        batch = on_host(buffer.sample(38, replace=False, beta=1, device=device))
        assert buffer.stats()["sampled"] == 38
    assert (
        (batch["x"] == batch["ids"]).all()
        and len(set(batch["ids"])) == 38
        and batch["ids"].min() >= 20
    )
    np.testing.assert_allclose(batch["w"], batch["p"].min() / batch["p"], rtol=1e-5)


def test_rows_stay_whole_with_writers_running(device, way, start, closing):
    buffer = closing(ReplayBuffer.create(tagged(3584), 64, alpha=0.6))
    for writer in (1, 2):
        start(lap, buffer, writer)
    eventually(lambda: buffer.stats()["added"] > 1000)
    batches = [buffer.sample(32, device=device) for _ in range(200)]
    assert all((batch["payload"] == batch["tag"][:, None]).all() for batch in batches)


def test_one_tensor_may_be_changed_in_place_while_autograd_holds_another(device, way):
    with ReplayBuffer.create({"a": Field(), "b": Field()}, 4) as buffer:
        buffer.add(3, 5)
        a, b = buffer.sample(2, device=device).values()
    weight = torch.ones((), device=device, requires_grad=True)
    loss = (weight * a).sum()
    b *= 2
    loss.backward()
    assert weight.grad == 6


@needs_cuda
def test_a_gpu_reads_the_ring_itself_on_any_stream_and_batches_outlive_the_handle(monkeypatch):
    buses, bus_to = [], gpu_memory.bus_to
    monkeypatch.setattr(
        gpu_memory, "bus_to", lambda *args: buses.append(bus_to(*args)) or buses[-1]
    )
    with numbers(100_000, 100_000) as buffer, torch.cuda.stream(torch.cuda.Stream()):
        sums = [
            (b["x"] - b.ids).abs().sum()
            for b, _ in zip(buffer.loader(50_000, device="cuda"), range(50), strict=False)
        ]
        batch = buffer.sample(50_000, device="cuda")
        assert buses.pop().slots() is not None
    gc.collect()
    torch.cuda.synchronize()
    assert sum(sums) == 0 and torch.equal(batch["x"], batch.ids)


def test_torchs_default_device_changes_nothing(device, way):
    with numbers(8, 8) as buffer, torch.device("meta"):
        batch = buffer.sample(4, device=device)
        buffer.sample(4, out=batch)
        mixed = Mixture([(buffer, 1)]).sample(4, device=device).take([0])
        assert buffer.tensors()["x"].tolist() == list(range(8))
    assert batch["x"].tolist() == batch.ids.tolist() and mixed.source.device.type == device


def test_each_tensor_has_its_own_memory_so_a_batch_can_be_saved(device, way):
    with ReplayBuffer.create({"image": Field(999, "uint8"), "reward": Field()}, 9) as buffer:
        buffer.extend(np.ones((9, 999)), range(9))
        batch = buffer.sample(32, device=device)
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in arrays_of(batch))
    torch.save(batch, io.BytesIO())


def test_only_the_columns_of_the_chosen_fields_are_fetched(device, monkeypatch):
    def fetched(slots, words, index):
        widths.append(8 * len(words))
        return fetch(slots, words, index)

    widths, fetch, rng = [], gpu_gather._fetched, np.random.default_rng(0)
    monkeypatch.setattr(gpu_gather, "_fetched", fetched)
    monkeypatch.setattr(gpu_gather, "DIRECT_BYTES", 0)
    fields = {"state": Field(3), "left": Field(5000, "uint8"), "right": Field(2000, "uint8")}
    with ReplayBuffer.create(fields, 9) as buffer:
        buffer.extend(*(rng.integers(99, size=(9, *field.shape)) for field in fields.values()))
        assert_agree(
            buffer, device, lambda b, d: [b.sample(5, fields=["right", "state"], device=d)]
        )
    assert widths == [16, 2000]


@needs_cuda
def test_a_loader_does_not_spoil_the_capture_of_a_graph():
    with numbers(9, 9) as buffer, buffer.loader(2**20, device="cuda", prefetch=64) as loader:
        total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        next(loader)
        with torch.cuda.graph(graph):
            total += 1
            time.sleep(0.2)
        graph.replay()
        assert total.item() == 1 and next(loader).size == 2**20

import time

import numpy as np
import pytest
import torch
from support import PATIENCE, assert_same, finish
from torch import nn

from shmreplay import ClosedError, SharedWeights


def network():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    model(torch.randn(5, 3))  # so that its buffers differ from a new one's
    return model


def test_a_module_arrives_with_its_buffers_once_for_each_version():
    source, target = network(), network()
    with SharedWeights.create(source) as weights, SharedWeights.attach(weights.name) as guest:
        parameter = target[0].weight
        assert guest.pull(target) and not guest.pull(target)
        assert_same(target.state_dict(), source.state_dict())
        source = network()
        assert weights.publish(source) == guest.version == 2
        assert guest.pull(target)
        assert torch.equal(parameter, source[0].weight) and parameter.requires_grad


def test_a_process_without_torch_can_pull_into_arrays(start):
    source = network()

    def pull():
        arrays = {key: np.zeros_like(value.numpy()) for key, value in source.state_dict().items()}
        assert weights.pull(arrays)
        assert_same(arrays, source.state_dict())

    with SharedWeights.create(source) as weights:
        weights.pull(network())
        finish(start(pull))


def test_odd_tensors_keep_their_values():
    source = {
        "half": torch.randn(3).bfloat16(),
        "turned": torch.randn(2, 3).T,
        "one": torch.randn(4, 2)[:1, 1],
        "none": torch.ones(0),
    }
    target = {key: torch.zeros_like(value) for key, value in source.items()}
    with SharedWeights.create(source) as weights:
        weights.pull(target)
    assert all(torch.equal(source[key], target[key]) for key in source)


@pytest.mark.parametrize(
    "change", [{"b": np.zeros(3)}, {"b": np.zeros(2, np.int64)}, {"c": np.zeros(2)}, {"b": None}]
)
def test_another_model_is_refused_and_left_untouched(change):
    model = {
        key: value
        for key, value in {"a": np.zeros(2), "b": np.zeros(2), **change}.items()
        if value is not None
    }
    with SharedWeights.create({"a": np.ones(2), "b": np.ones(2)}) as weights:
        for call in (weights.pull, weights.publish):
            with pytest.raises(ValueError, match="'[bc]'"):
                call(model)
        assert weights.version == 1 and not model["a"].any()


def test_a_pull_never_mixes_versions(start, closing):
    model = {"a": np.zeros(20_000), "b": np.zeros(20_000)}
    weights = closing(SharedWeights.create(model))

    def publish(offset):
        for value in range(offset, 10**9, 3):
            weights.publish({key: np.full(20_000, float(value)) for key in model})

    for offset in range(3):
        start(publish, offset)
    pulls, deadline = 0, time.monotonic() + PATIENCE
    while (pulls < 300 or weights.version < 5000) and time.monotonic() < deadline:
        pulls += weights.pull(model)
        assert (model["a"] == model["b"][-1]).all() and (model["b"] == model["a"][0]).all()
    assert pulls >= 300


def test_exist_ok_keeps_what_was_published(name):
    with SharedWeights.create({"a": np.ones(2)}, name=name) as first:
        model = {"a": np.zeros(2)}
        with SharedWeights.create(model, name=name, exist_ok=True) as second:
            first.shutdown()
            assert second.pull(model) and model["a"].all()
            with pytest.raises(ClosedError):
                second.publish(model)


@pytest.mark.parametrize(
    "kind", [int, float, lambda n: [n, n], lambda n: torch.tensor(n), np.array]
)
def test_a_modules_extra_state_arrives_as_load_state_dict_would_bring_it(kind):
    class Counting(nn.Linear):
        count = 0

        def get_extra_state(self):
            return kind(self.count)

        def set_extra_state(self, state):
            self.received = state

    source, target = (nn.Sequential(Counting(1, 1)) for _ in range(2))
    source[0].count = 7
    with SharedWeights.create(source) as weights:
        assert weights.pull(target)
    assert type(target[0].received) is type(kind(7)) and target[0].weight == source[0].weight
    assert_same(target[0].received, kind(7))


def test_a_modules_hooks_see_a_pull():
    target, seen = nn.Sequential(nn.Linear(1, 1)), []
    target[0].register_load_state_dict_post_hook(lambda part, _: seen.append(part.bias.item()))
    with SharedWeights.create(source := nn.Sequential(nn.Linear(1, 1))) as weights:
        weights.pull(target)
    assert seen == [source[0].bias.item()]


def nested(value):
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.weight, value)
    arrays = {"w": np.full((2, 2), value), "t": torch.full((2,), value), "none": {}}
    return {
        "actor": layer,
        "inner": {"critic": network(), **arrays},
        "step": int(value),
        "lr": value,
    }


def test_nested_dicts_of_modules_arrays_and_numbers_arrive():
    source, target = nested(3.0), nested(0.0)
    array = target["inner"]["w"]
    with SharedWeights.create(source) as weights, SharedWeights.attach(weights.name) as guest:
        assert guest.pull(target)
    assert (target["step"], target["lr"], type(target["step"])) == (3, 3.0, int)
    assert (array == 3).all() and (target["inner"]["t"] == 3).all() and target["actor"].weight == 3
    assert_same(target["inner"]["critic"].state_dict(), source["inner"]["critic"].state_dict())


def test_read_gives_fresh_arrays_in_the_models_nesting():
    source = nested(3.0) | {"half": torch.tensor([1.5, -3]).bfloat16()}
    with SharedWeights.create(source) as weights, SharedWeights.attach(weights.name) as guest:
        tree = guest.read()
        guest.read()["inner"]["w"][:] = 0
        weights.publish(nested(4.0) | {"half": source["half"]})
        assert guest.read()["step"] == 4
    assert list(tree) == list(source) and tree["inner"]["none"] == {} and tree["step"] == 3
    assert (tree["inner"]["w"] == 3).all() and tree["half"].tolist() == [1.5, -3]
    assert_same(tree["actor"], source["actor"].state_dict())


def test_what_cannot_be_loaded_in_place_is_pointed_to_read():
    model = {"a": np.zeros(2), "b": {"c": np.broadcast_to(0.0, 2)}}
    with SharedWeights.create({"a": np.ones(2), "b": {"c": np.ones(2)}}) as weights:
        with pytest.raises(TypeError, match=r"'b/c'.*read\(\)"):
            weights.pull(model)
        model["b"] = model
        with pytest.raises(ValueError, match="deep"):
            weights.publish(model)
    assert not model["a"].any()


def test_pulled_version_is_this_handles_in_this_process(start):
    def child():
        assert weights.pulled_version == 0

    model = {"a": np.ones(2)}
    with SharedWeights.create(model) as weights:
        assert weights.pulled_version == 0 and weights.pull(model)
        weights.publish(model)
        assert (weights.pulled_version, weights.version) == (1, 2)
        weights.read()
        assert weights.pulled_version == 2 and weights.pull(model)
        finish(start(child))


FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("published", FLOATS)
def test_pull_casts_floats_as_load_state_dict_does(published, hooked):
    source = network().to(published)
    with SharedWeights.create(source) as weights:
        for dtype in FLOATS:
            target, expected = network().to(dtype), network().to(dtype)
            if hooked:
                target.register_load_state_dict_post_hook(lambda *_: None)
            expected.load_state_dict(source.state_dict())
            with SharedWeights.attach(weights.name) as guest:
                guest.pull(target)
            torch.testing.assert_close(target.state_dict(), expected.state_dict(), rtol=0, atol=0)
            if dtype != published:
                with pytest.raises(ValueError, match="expected"):
                    weights.publish(target)


def test_autograd_notices_a_pull_and_a_replaced_parameter_is_followed():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    with SharedWeights.create(model) as weights:
        assert list(weights.read()) == list(model.state_dict())
        loss = model(torch.ones(3, 2, requires_grad=True)).sum()
        assert weights.pull(model)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        model[0].weight = torch.nn.Parameter(torch.arange(4.0).reshape(2, 2).T)
        weights.publish(model)
        assert weights.read()["0.weight"].tolist() == [[0, 2], [1, 3]]

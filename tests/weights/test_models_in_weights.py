"""Which models `SharedWeights` takes, and what arrives in them."""

import tracemalloc

import numpy as np
import pytest
import torch
from support import assert_same, finish
from torch import nn

from shmreplay import SharedWeights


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


def test_each_model_is_loaded_once_for_each_version_however_it_is_wrapped():
    learner, actor, evaluator = (nn.Linear(2, 1) for _ in range(3))
    with SharedWeights.create({"net": learner, "step": 0}) as weights:
        for step in 1, 2:
            weights.publish({"net": learner, "step": step})
            for net in actor, evaluator:
                assert weights.pull(mine := {"net": net, "step": 0})
                assert torch.equal(net.weight, learner.weight) and mine["step"] == step
            assert not weights.pull(mine) and not weights.pull({"net": actor, "step": step})
            assert weights.pull({"net": actor, "step": 0})
    with SharedWeights.create(learner) as weights:
        assert weights.pull(actor.state_dict()) and not weights.pull(actor.state_dict())
        assert all(weights.pull(nn.Linear(2, 1)) for _ in range(3))  # perhaps at one address


def test_lists_and_tuples_nest_as_dicts_do():
    def model(value):
        layers = [(np.full(2, value, "float32"), np.full(2, value, "int32")), ()]
        return {"layers": layers, "more": [{"w": np.full(1, value)}, value]}

    with SharedWeights.create(model(3)) as weights, SharedWeights.attach(weights.name) as guest:
        read = guest.read()
        assert_same(read["layers"][0], model(3)["layers"][0])
        assert [array.dtype.name for array in read["layers"][0]] == ["float32", "int32"]
        assert type(read["layers"]) is list and read["layers"][1] == () and read["more"][1] == 3
        assert guest.pull(mine := model(0)) and repr(mine) == repr(model(3))
    with SharedWeights.create((np.ones(1), np.zeros(2))) as weights:
        assert_same(weights.read(), (np.ones(1), np.zeros(2)))


def test_a_tuple_in_a_modules_extra_state_arrives_as_one():
    class Normalizer(nn.Module):
        def __init__(self, value):
            super().__init__()
            self.moments = np.full(2, value), torch.full((3,), value)

        def get_extra_state(self):
            return self.moments

        def set_extra_state(self, state):
            self.moments = state

    with SharedWeights.create(Normalizer(1.0)) as weights:
        mine = Normalizer(0.0)
        assert weights.pull(mine) and type(mine.moments) is tuple
    assert_same(mine.moments, (np.ones(2), np.ones(3)))


def tied():
    model = nn.Sequential(nn.Embedding(2000, 64), nn.Linear(64, 2000, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_tensors_are_stored_once_and_must_stay_equal():
    source, apart = tied(), tied()
    apart[1].weight = nn.Parameter(torch.zeros(2000, 64))
    with SharedWeights.create(source) as weights, SharedWeights.attach(weights.name) as guest:
        assert weights._segment.header.body_bytes < 3.01 * source[0].weight.nbytes
        with pytest.raises(ValueError, match="'0.weight' and '1.weight' differ"):
            weights.publish(apart)
        for target in tied(), apart:
            assert guest.pull(target)
            assert_same(target.state_dict(), source.state_dict())
        assert weights.publish(apart) == 2 and list(guest.read()) == ["0.weight", "1.weight"]
    with SharedWeights.create({"online": source, "target": source}) as weights:
        weights.publish({"online": source, "target": tied()})


@pytest.mark.parametrize("hooked", [False, True])
def test_wrappers_do_not_count_in_names(hooked):
    source, target = nn.ModuleDict({"module": network()}), nn.ModuleDict({"module": network()})
    if hooked:
        for model in source, target:
            model["module"].register_load_state_dict_post_hook(lambda *_: None)
    wrapped = nn.DataParallel(nn.ModuleDict({"module": nn.DataParallel(source["module"])}))
    with SharedWeights.create(wrapped) as weights:
        assert list(weights.read()) == list(source.state_dict())
        weights.pull(nn.ModuleDict({"module": nn.DataParallel(target["module"])}))
        assert_same(target.state_dict(), source.state_dict())
        weights.publish({f"_orig_mod.{name}": value for name, value in source.state_dict().items()})


@pytest.mark.parametrize("hooked", [False, True])
def test_a_part_of_a_model_is_loaded_only_on_request(hooked):
    source, target = network(), network()
    if hooked:
        target.register_load_state_dict_post_hook(lambda *_: None)
    before = target[0].weight.clone()
    with SharedWeights.create({"0.bias": source[0].bias, "head": np.ones(2)}) as weights:
        with pytest.raises(ValueError, match="lacks the array 'head'; to take only a part"):
            weights.pull(target, strict=False)
        with pytest.raises(ValueError, match="none of the published arrays"):
            weights.pull({"other": np.ones(2)}, strict=False)
        with pytest.raises(ValueError, match="lacks the array 'head'.*strict=False"):
            weights.pull({"0.bias": np.ones(4)})
        assert weights.pull(part := {"head": np.zeros(2)}, strict=False) and part["head"].all()
    with SharedWeights.create({"0.bias": source[0].bias}) as weights:
        with pytest.raises(ValueError, match="that the weights lack.*strict=False"):
            weights.pull(target)
        assert weights.pull(target, strict=False)
    assert torch.equal(target[0].bias, source[0].bias) and torch.equal(target[0].weight, before)


@pytest.mark.parametrize("narrow", [torch.bfloat16, "float16"])
def test_store_as_narrows_arrays_of_floats(narrow):
    def model(scale):
        return {"net": network(), "mean": np.arange(3) / 3 * scale, "count": 1e6 + scale}

    source, target = model(1), model(0)
    dtype = getattr(torch, narrow) if isinstance(narrow, str) else narrow
    with SharedWeights.create(model(2), store_as=narrow) as weights:
        with SharedWeights.attach(weights.name) as guest:
            guest.publish(source)
        with pytest.raises(ValueError, match="'mean' has a number that would be infinite"):
            weights.publish(model(1e300))
        assert weights.pull(target) and weights.version == 2 and target["count"] == 1e6 + 1
    assert torch.equal(target["net"][0].weight, source["net"][0].weight.to(dtype).float())
    assert target["mean"].tolist() == torch.tensor(source["mean"]).to(dtype).tolist()
    assert target["net"][1].num_batches_tracked == 1
    with pytest.raises(ValueError, match="store_as"):
        SharedWeights.create(source, store_as="int8")


def test_a_pull_takes_no_private_copy_and_leaves_no_tensor_over_the_shared_memory():
    class Keeping(nn.Linear):
        def get_extra_state(self):
            return torch.ones(3)

        def set_extra_state(self, state):
            self.kept = state

    with SharedWeights.create(Keeping(1000, 1000)) as weights:
        for target in Keeping(1000, 1000), Keeping(1000, 1000).double():
            with torch.profiler.profile(profile_memory=True) as profile:
                tracemalloc.start()
                weights.pull(target)
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
            assert max(peak, *(event.cpu_memory_usage for event in profile.events())) < 400_000
            assert not np.shares_memory(target.kept.numpy(), weights._segment.body())

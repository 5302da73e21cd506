"""After a pull that returns True, two models give the same outputs, however each is held."""

import collections
import copy
import itertools

import numpy as np
import pytest
import torch
from support import ROOT, on_loopback, python, snippets
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from shmreplay import SharedWeights

TOKENS = torch.arange(6)


def policy(tied=False):
    body = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    model = nn.Sequential(nn.Embedding(6, 4), body, nn.Linear(4, 6))
    if tied:
        model[2].weight = model[0].weight
    return model


def checkpointed(model):
    model[1] = checkpoint_wrapper(model[1])
    return model


def made_in_inference_mode(model):
    with torch.inference_mode():
        return copy.deepcopy(model)


HOLDERS = {
    "plain": lambda model: model,
    "checkpointed": checkpointed,
    "traced": lambda model: torch.jit.trace(model, TOKENS),
    "scripted": torch.jit.script,
    "inference": made_in_inference_mode,
    "inference, checkpointed": lambda model: checkpointed(made_in_inference_mode(model)),
    "data parallel": nn.DataParallel,
}
MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


def train(model):
    with torch.inference_mode():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter))


def outputs(model):
    with torch.no_grad():
        return model(TOKENS)


def assert_follows(learner, actor, mode=torch.no_grad, shared=lambda model: model):
    """The actor stays in `mode` throughout, as around a collector's whole loop."""
    with SharedWeights.create(shared(learner)) as weights:
        versions = []
        for _ in range(2):
            train(learner)
            with mode():
                versions.append((outputs(learner), copy.deepcopy(shared(learner))))
        with mode():
            for expected, state in versions:
                weights.publish(state)
                assert weights.pull(actor) and not weights.pull(actor)
                torch.testing.assert_close(outputs(actor), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_either_side_may_be_held_in_any_way(holder, tied):
    hold = HOLDERS[holder]
    for publishing, pulling in itertools.product([hold, HOLDERS["plain"]], repeat=2):
        assert_follows(publishing(policy(tied)), pulling(policy(tied)))
    for shared in (lambda m: m.state_dict()), (lambda m: dict(m.named_parameters())):
        assert_follows(hold(policy()), policy(), shared=shared)


@pytest.mark.parametrize("mode", MODES)
def test_an_actor_may_stay_in_a_mode_while_it_pulls(mode):
    for hold in HOLDERS["plain"], checkpointed:
        assert_follows(policy(), hold(policy()), MODES[mode])


def compile_and_shard(store):
    from torch.distributed.device_mesh import init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
    ddp = nn.parallel.DistributedDataParallel

    def compiled(model):
        return torch.compile(model, backend="aot_eager")

    for hold in ddp, compiled, lambda model: compiled(ddp(checkpointed(model))):
        learner, actor = hold(policy()), hold(policy())
        for shared in nn.Module.state_dict, lambda m: dict(m.named_parameters()):
            assert_follows(learner, policy(), shared=shared)
        with SharedWeights.create(learner) as weights:
            assert list(weights.read()) == list(policy().state_dict())
        assert_follows(policy(), actor)

    try:
        from torch.distributed.fsdp import fully_shard
    except ImportError:
        return  # torch before 2.6
    model, actor = policy(), policy()
    expected = outputs(model)
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    with SharedWeights.create(policy()) as weights:
        for call in SharedWeights.create, weights.publish, weights.pull:
            with pytest.raises(TypeError, match="DTensor.*get_model_state_dict"):
                call(model)
        recipe = snippets(ROOT / "docs" / "weights.md", "py")
        exec(recipe, {"model": model, "weights": weights, "rank": 0})
        assert weights.pull(actor) and torch.equal(outputs(actor), expected)


@pytest.mark.slow
def test_models_under_ddp_compile_and_fsdp_are_shared_or_refused(tmp_path):
    code = """
        import sys
        sys.path[:0] = sys.argv[2:]
        import test_outputs
        test_outputs.compile_and_shard(sys.argv[1])
    """
    paths = tmp_path / "store", ROOT / "tests", ROOT / "tests" / "weights"
    python(code, *paths, before=[*on_loopback(), "env", "GLOO_SOCKET_IFNAME=lo"])


@pytest.mark.slow
def test_a_peft_adapter_arrives_whole_or_is_refused():
    peft = pytest.importorskip("peft")

    def adapted(*targets):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=targets or ["1.0", "2"], r=2)
        return peft.get_peft_model(policy(), config)

    def adapter(model):
        return {name: p for name, p in model.named_parameters() if p.requires_grad}

    learner, actor = adapted(), adapted()
    for parameter in adapter(learner).values():
        nn.init.normal_(parameter)
    for shared in adapter(nn.DataParallel(learner)), learner:
        with SharedWeights.create(shared) as weights:
            with pytest.raises(ValueError, match="lacks the array|unknown array"):
                weights.pull(adapted("2"), strict=False)
            (actor := adapted()).merge_adapter()
            for call in SharedWeights.create, weights.publish, weights.pull:
                with pytest.raises(ValueError, match="merged.*unmerge_adapter"):
                    call(actor)
            actor.unmerge_adapter()
            assert weights.pull(actor, strict=False)
            torch.testing.assert_close(outputs(actor), outputs(learner))
    assert_follows(learner.merge_and_unload(), policy())


def test_two_arrays_go_into_a_tied_one_only_while_they_are_equal():
    learner, actor = policy(), policy(tied=True)
    before = outputs(actor)
    with SharedWeights.create(learner) as weights:
        with pytest.raises(ValueError, match="'0.weight' and '2.weight' are one in this model"):
            weights.pull(actor)
        assert torch.equal(outputs(actor), before) and weights.pulled_version == 0
        learner[2].weight.data.copy_(learner[0].weight), weights.publish(learner)
        assert weights.pull(actor) and torch.equal(outputs(actor), outputs(learner))
    with (
        SharedWeights.create({"a": np.zeros(2), "b": np.ones(2)}) as weights,
        pytest.raises(ValueError, match="are one in this model"),
    ):
        weights.pull(dict.fromkeys("ab", np.zeros(2)))


def test_what_else_a_model_cannot_hold_is_refused_and_changes_nothing():
    weight, wide = torch.rand(2, 3), torch.tensor([1.0, 1e5])
    published = {"first": torch.ones(1), "down": weight, "up": weight.T.clone(), "wide": wide}

    def model(**changes):
        tied = torch.zeros(2, 3)
        return {"first": torch.zeros(1), "down": tied, "up": tied.T, "wide": wide * 0} | changes

    with SharedWeights.create(published) as weights:
        assert weights.pull(mine := model()) and torch.equal(mine["up"], weight.T)
        for mine, message in (
            (model(wide=torch.zeros(2).half()), "too large for float16"),
            (model(wide=torch.zeros(1).expand(2)), "is expanded"),
            (model(up=(shared := torch.zeros(3, 2)), down=shared.view(2, 3)), "are one in this"),
        ):
            with pytest.raises((TypeError, ValueError), match=message):
                weights.pull(mine)
            assert not mine["first"]


def test_a_part_that_was_replaced_is_loaded_again():
    learner, models = policy(), {"actor": policy(), "mean": np.zeros(1)}
    with SharedWeights.create({"actor": learner, "mean": np.ones(1)}) as weights:
        for replace in (
            lambda: None,
            lambda: models.update(actor=policy()),
            lambda: models.update(mean=np.zeros(1)),
            lambda: models["actor"][1].add_module("0", nn.Linear(4, 4)),
            lambda: setattr(models["actor"][2], "bias", nn.Parameter(torch.zeros(6))),
        ):
            replace()
            assert weights.pull(models) and not weights.pull(models)
            assert torch.equal(outputs(models["actor"]), outputs(learner)) and models["mean"] == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2, device="meta"), "meta device"),
        (lambda: nn.LazyLinear(2), "run the model once"),
        (lambda: {"weight": torch.eye(2).to_sparse(), "bias": torch.ones(2)}, "sparse"),
    ],
)
def test_a_tensor_without_ordinary_memory_is_refused_with_the_remedy(make, message):
    with SharedWeights.create(nn.Linear(2, 2)) as weights:
        for call in SharedWeights.create, weights.publish, weights.pull:
            with pytest.raises(TypeError, match=f"'weight' .*{message}"):
                call(make())


Layer = collections.namedtuple("Layer", ["w", "b"])
Schedule = collections.namedtuple("Schedule", ["step", "rate"])


def test_read_gives_a_jax_tree_back_with_its_structure():
    jax = pytest.importorskip("jax")
    layers = [Layer(jax.numpy.ones((2, 2)), None), Layer(jax.numpy.eye(2), jax.numpy.ones(2))]
    tree = {"layers": layers, "schedule": Schedule(3, 0.5), "nothing": None}
    with SharedWeights.create(tree) as weights, SharedWeights.attach(weights.name) as guest:
        read = guest.read()
    assert jax.tree.structure(read) == jax.tree.structure(tree)
    assert jax.tree.all(jax.tree.map(np.array_equal, read, tree))


def test_a_named_tuple_whose_class_is_not_here_keeps_its_name_and_fields():
    local = collections.namedtuple("Local", ["w"])
    with SharedWeights.create(local(np.ones(1))) as weights:
        assert repr(weights.read()) == "Local(w=array([1.]))"

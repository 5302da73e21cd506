"""A learner's state, in the checkpoint of its buffer."""

import argparse
import collections
import copy
import itertools
import math
import random
import signal

import h5py
import ml_dtypes
import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from support import numbers, strike_at_line
from torch import nn

from shmreplay import FormatError, ReplayBuffer, load_state

Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.h5"


def learner(seed, width=4, optimizer=torch.optim.Adam, norm=nn.BatchNorm1d):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), norm(width), nn.Linear(width, 1))
    scale = torch.rand((), requires_grad=True)
    optimizer = optimizer([*model.parameters(), scale], lr=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    parts = {"optimizer": optimizer, "schedule": schedule, "model": model, "scale": scale}
    return parts | {"updates": 0, "losses": []}


def train(parts, updates):
    for _ in range(updates):
        x = torch.arange(12.0).reshape(4, 3).add(parts["updates"]).sin()
        parts["optimizer"].zero_grad()
        (loss := (parts["model"](x) * parts["scale"] - 1).square().mean()).backward()
        parts["optimizer"].step(), parts["schedule"].step()
        parts["updates"] += 1
        parts["losses"].append(loss.item())
    return parts


def frozen(value):
    """Equal only for the same types and the same bits."""
    if hasattr(value, "state_dict"):
        return frozen(value.state_dict())
    if isinstance(value, dict):
        return [(frozen(key), frozen(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [frozen(part) for part in value]
    if isinstance(value, torch.Tensor):
        flat = value.detach().resolve_conj().flatten().contiguous()
        return value.dtype, value.shape, flat.view(torch.uint8).tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return type(value), repr(value)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_training_goes_on_bit_for_bit(norm, file):
    numbers(4, 3).save(file, state=(first := train(learner(0, norm=norm), 3)))
    second = learner(1, norm=norm)
    places = [parameter.data_ptr() for parameter in second["model"].parameters()]
    assert load_state(file, into=second) is second
    assert places == [parameter.data_ptr() for parameter in second["model"].parameters()]
    assert type(second["schedule"].milestones) is collections.Counter
    assert frozen(train(second, 4)) == frozen(train(first, 4))
    assert ReplayBuffer.load(file)[:]["x"].tolist() == [0, 1, 2]


def test_every_kind_of_value_comes_back_as_it_was(file):
    dtypes = torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.float16, torch.complex64
    state = {
        "simple": [None, True, -(2**127), 0.1, -0.0, math.nan, math.inf, "é\0\ud800", b"\0", b""],
        "numpy": [np.float64(1), np.bool_(0), np.array(2), np.eye(3)[::2].T, np.zeros((0, 2))],
        "narrow": [np.ones(2, ml_dtypes.bfloat16), np.ones((), ml_dtypes.bfloat16)],
        "tensors": [torch.ones(shape).to(dtype) for dtype in dtypes for shape in [(), (2, 0), 3]],
        "views": [torch.eye(3).T[1:], torch.tensor([1j]).conj(), torch.ones(1).expand(3)],
        "generators": (random.getstate(), np.random.default_rng(0).bit_generator.state),
        "empty": [{}, [], ()],
    }
    keys = 1, "1", None, 0.5, "", ".", "a/b", "%%1", "\0", "é" * 70_000
    state["keys"] = {key: np.full(1, i) for i, key in enumerate(keys)}
    numbers(1).save(file, state=state)
    assert frozen(load_state(file)) == frozen(state)


def test_plain_h5py_reads_it_and_objects_come_as_their_state_dicts(file):
    numbers(4, 2).save(file, state=(parts := train(learner(0), 1)))
    with h5py.File(file) as root:
        assert root["x"][:].tolist() == [0, 1]
        weights = root["_shmreplay/state/model/0.weight"][:]
        assert weights.tolist() == parts["model"][0].weight.tolist()
    assert frozen(load_state(file)) == frozen(parts)


def test_arrays_and_containers_are_loaded_in_place_and_none_takes_anything(file):
    saved = {"pair": Pair(np.ones(2), 3), "scores": {"a": [1, 2]}, "model": nn.Linear(1, 1)}
    numbers(1).save(file, state=saved | {"best": torch.ones(())})
    array, scores = np.zeros(2), {"old": 0}
    into = {"pair": Pair(array, 0), "scores": scores, "model": None, "best": -math.inf}
    load_state(file, into=into)
    assert into["pair"].first is array and array.tolist() == [1, 1] and into["pair"].second == 3
    assert scores == {"a": [1, 2]} and into["best"] == 1
    assert frozen(into["model"]) == frozen(saved["model"])


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_wrappers_do_not_count_in_names(norm, file):
    def wrapped(model):
        return nn.DataParallel(nn.Sequential(nn.DataParallel(model[0]), *model[1:]))

    one, other, third = (learner(seed, norm=norm)["model"] for seed in range(3))
    numbers(1).save(file, state=wrapped(one)), load_state(file, into=other)
    numbers(1).save(file, state=other), load_state(file, into=wrapped(third))
    assert frozen(one) == frozen(other) == frozen(third)


def test_a_normalizers_attributes_are_loaded_though_they_have_become_scalars(file):
    (saved := RunningMeanStd()).update(np.arange(5.0))
    numbers(1).save(file, state={"returns": vars(saved)})
    load_state(file, into={"returns": vars(fresh := RunningMeanStd())})
    assert (fresh.mean, fresh.var, fresh.count) == (saved.mean, saved.var, saved.count)


def test_arrays_that_cannot_be_written_to_are_checked_and_replaced(file):
    class Foreign:
        def __init__(self, *shape):
            self.shape, self.dtype = shape, np.dtype(float)

        def __array__(self, dtype=None, copy=None):
            return np.ones(self.shape)

    numbers(1).save(file, state={"p": {"w": Foreign(2)}})
    assert load_state(file, into={"p": {"w": Foreign(2)}})["p"]["w"].tolist() == [1, 1]
    for other in {"w": Foreign(3)}, {"v": Foreign(2)}:
        with pytest.raises(ValueError, match=r"into\['p'\]\['[vw]'\]"):
            load_state(file, into={"p": other})


def test_a_lazy_module_resumes_with_its_optimizer(file):
    saved, fresh = ([m := nn.LazyLinear(1), torch.optim.Adam(m.parameters())] for _ in "ab")
    saved[0](torch.ones(3)).sum().backward(), saved[1].step()
    numbers(1).save(file, state=saved)
    assert frozen(load_state(file, into=fresh)) == frozen(saved)


@pytest.mark.parametrize("kind", [lambda: nn.Linear(2, 2), lambda: nn.BatchNorm1d(2)])
def test_what_stands_in_two_places_takes_only_equal_values(kind, file):
    def tied(one, other):
        other.weight = one.weight
        return nn.Sequential(one, other)

    one, other, model = kind(), kind(), kind()
    other.weight.data += 1
    for saved, into in (
        ([one, other], [model, model]),
        (nn.Sequential(one, other), tied(kind(), kind())),
        ([np.ones(2), np.zeros(2)], [np.zeros(2)] * 2),
    ):
        numbers(1).save(file, state=saved)
        before = frozen(into)
        with pytest.raises(ValueError, match=r"into\[.*0.*\] and into\[.*1.*\] are one"):
            load_state(file, into=into)
        assert frozen(into) == before
    numbers(1).save(file, state=(saved := [one, one, tied(kind(), other)]))
    assert frozen(load_state(file, into=[model, model, tied(kind(), kind())])) == frozen(saved)


def _circle():
    (parts := []).append(parts)
    return parts


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: {1, 2}, r"state\['a'\]\[0\]: a set cannot be stored"),
        (lambda: argparse.Namespace(), r"\[0\]: a argparse.Namespace .* vars\(\)"),
        (lambda: np.random.default_rng(), "bit_generator.state"),
        (lambda: np.array([None]), r"\[0\]: expected an array of numbers"),
        (lambda: np.ma.array([1]), "MaskedArray cannot"),
        (lambda: {(1, 2): 0}, r"\[0\]: expected keys that are text or numbers"),
        (lambda: torch.eye(2).to_sparse(), r"\[0\] is sparse"),
        (lambda: nn.Linear(1, 1, device="meta"), r"\[0\]\['weight'\] is on the meta device"),
        (lambda: nn.Linear, "a type cannot"),
        (lambda: 2**5000, "4,096 bits"),
        (lambda: torch.zeros([1] * 33), "at most 32 axes"),
        (_circle, "holds itself"),
        (lambda: [np.int8(0)] * 100_001, "100,000 arrays"),
    ],
)
def test_a_state_that_cannot_be_stored_is_named_and_leaves_the_old_file(value, message, file):
    (buffer := numbers(1)).save(file, state=1)
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.save(file, state={"a": [value()]})
    assert load_state(file) == 1 and list(file.parent.iterdir()) == [file]


class Picky:
    def __init__(self):
        self.values = [0]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values[:] = state["values"]
        if self.values != [0]:
            raise KeyError("not mine")


def _without(key):
    return lambda parts: {name: part for name, part in parts.items() if name != key}


def _with(**others):
    return lambda parts: parts | {name: make() for name, make in others.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_without("optimizer"), r"into\['optimizer'\] is missing, and file .*run.h5' has it"),
        (lambda p: _without("model")(p) | {"modl": None}, r"\['modl'\] is not in .* 'model'\?"),
        (lambda parts: list(parts.values()), "into: .* has a dict, and this has a list of 6"),
        (lambda _: {}, "has objects, and this has nothing"),
        (lambda _: learner(1, 5), r"\['optimizer'\]\['state'\]\[0\].* \(4, 3\), .* \(5, 3\)"),
        (lambda _: learner(1, optimizer=torch.optim.SGD), r"\['optimizer'\]: .*Adam, .*SGD"),
        (lambda _: learner(1, norm=nn.Identity), r"groups of \[7\] parameters, and this has \[5\]"),
        (_with(model=lambda: learner(1, 5)["model"]), r"(?s)\['model'\] does not take.*0.weight"),
        (_with(model=lambda: learner(1)["model"].double()), r"\['0.weight'\]: .*float32, .*64"),
        (_with(model=lambda: nn.Linear(3, 4)), r"into\['model'\]\['weight'\] is not in"),
        (_with(model=lambda: 0), r"\['model'\]: .*Sequential, and this has 0"),
        (_with(scale=lambda: torch.zeros(1)), r"\['scale'\]: .* float32 \(\), .* float32 \(1,\)"),
        (_with(scale=lambda: np.broadcast_to(np.float32(0), ())), r"\['scale'\] is read-only"),
        (_with(updates=lambda: nn.Linear(1, 1)), r"\['updates'\]: .* has 2, and this has a torch"),
    ],
)
def test_an_into_that_does_not_match_is_named_and_unchanged(change, message, file):
    numbers(1).save(file, state=train(learner(0), 2))
    before = frozen(into := change(train(learner(1), 1)))
    with pytest.raises((TypeError, ValueError), match=message):
        load_state(file, into=into)
    assert frozen(into) == before


def test_an_object_that_refuses_half_way_is_put_back_with_those_before_it(file):
    numbers(1).save(file, state=train(learner(0), 2) | {"last": {"values": [7]}})
    before = frozen(into := learner(1) | {"last": Picky()})
    with pytest.raises(ValueError, match=r"into\['last'\] does not take .*not mine"):
        load_state(file, into=into)
    assert frozen(into) == before


def test_files_with_no_state_or_a_damaged_one_are_refused(file, tmp_path):
    (buffer := numbers(1)).save(file)
    with pytest.raises(FormatError, match="has no state"):
        load_state(file)
    torch.save({}, other := tmp_path / "other.pt")
    with pytest.raises(FormatError, match="not a checkpoint"):
        load_state(other)
    for old, new in (b"spotted", b"spoiled"), (b'"updates",7', b'"updates",8'):
        buffer.save(file, state={"a": np.ones(2), "b": b"spotted", "updates": 7})
        file.write_bytes(file.read_bytes().replace(old, new))
        into = {"a": np.zeros(2), "b": b"", "updates": 0}
        with pytest.raises(FormatError, match="fails its checksum"):
            load_state(file, into=into)
        assert not into["a"].any()


def test_a_state_is_as_it_was_when_the_call_began(file):
    class Trains:
        def state_dict(self):
            weights.add_(1)
            return {}

    weights = torch.zeros(2)
    numbers(1).save(file, state=[weights, Trains()])
    assert load_state(file)[0].tolist() == [0, 0]


def test_a_load_under_autocast_or_into_inference_tensors_takes_effect(file):
    numbers(1).save(file, state=(saved := nn.Linear(2, 2)))
    with torch.inference_mode():
        frozen_model = nn.Linear(2, 2)
    with torch.autocast("cpu"):
        (model := nn.Linear(2, 2))(x := torch.ones(2))
        assert load_state(file, into=model)(x).tolist() == saved(x).tolist()
    assert frozen(load_state(file, into=frozen_model)) == frozen(saved)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_state_moves_between_devices(file):
    numbers(1).save(file, state=(saved := nn.Linear(2, 2).cuda()))
    assert load_state(file)["weight"].is_cpu
    assert load_state(file, into=nn.Linear(2, 2).cuda()).weight.equal(saved.weight)


@pytest.mark.slow
def test_a_kill_at_any_line_leaves_the_rows_and_the_state_of_one_save(file):
    buffer, parts = numbers(8, 1), train(learner(0), 1)
    buffer.save(file, state=parts)
    expected = {1: frozen(copy.deepcopy(parts)), 2: frozen(train(parts, 1))}
    buffer.add(1)
    modules, found = ["_storage/atomic", "_storage/checkpoint", "_storage/state"], []
    for nth in itertools.count(1):
        if not strike_at_line(lambda: buffer.save(file, state=parts), nth, signal.SIGKILL, modules):
            break
        with ReplayBuffer.load(file) as loaded:
            found.append(loaded.collected)
            assert frozen(load_state(file, into=learner(1))) == expected[len(loaded)]
    assert found.count(1) > 100 and found[-1] == 2

"""Every source, call, window and destination, crossed and compared with the naive model.

`python tests/crossing.py` runs all but Ray's, and writes the table in docs/combinations.md.
"""

import contextlib
import functools
import re
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from episode_model import Model
from support import PATIENCE, ROOT, assert_distributed

from shmreplay import Field, Hindsight, Mixture, ReplayBuffer, SequenceBatch, TrajectoryBuffer
from shmreplay._values.nesting import map_tree, with_paths

PAGE, MARKER = ROOT / "docs" / "combinations.md", "<!-- table -->\n"
NUMBER = Field((), "int64")
STEP = {"achieved_goal": NUMBER, "desired_goal": NUMBER}, NUMBER
OPTIONS = {"capacity": 48, "alpha": 1, "eps": 0, "seed": 0}
EXTRAS = {"memory": NUMBER}
DRAWS = 1500  # enough to reach every window, and for a chi-square test

# What the buffers hold


def goals(number, desired=None):
    return {
        "achieved_goal": number,
        "desired_goal": np.negative(number) if desired is None else desired,
    }


def mass_of(row_id):
    return 1 + row_id % 3


def is_chosen(ids):
    return ids % 7 != 3


def fill_with_steps(buffer, seed):
    """Two interleaved writers go round the ring. Each seed gives other lengths of episodes."""
    rng, model = np.random.default_rng(seed), Model(buffer.capacity, 1)
    with buffer.writer() as first, buffer.writer() as second:
        while model.rows < 70:
            key = int(rng.integers(2))
            writer = (first, second)[key]
            if key not in model.open:
                writer.reset(goals(model.reset(key)))
                continue
            ends = rng.random() < 0.15 + 0.15 * seed
            terminated = ends and model.rows % 2 == 0
            (row_id, action, *rest), obs = model.step(key, terminated, ends and not terminated)
            writer.step(action, goals(obs), *rest, memory=action, priority=mass_of(row_id))
    model.end(0), model.end(1)
    return model


def fill_with_rows(buffer, seed):
    ids = np.arange(30 + 40 * seed)
    buffer.extend(x=7 * ids + seed, priority=mass_of(ids))
    return {i: {"x": 7 * i + seed} for i in ids[-buffer.capacity :].tolist()}


# What each window gives: from a model to {(id, variant): row}. The variant is what a window
# chooses at random, such as a gap, and otherwise 0.


def spelled(row):
    return {key: goals(value) if key.endswith("obs") else value for key, value in row.items()}


def fixed(rows):
    return {(i, 0): spelled(row) for i, row in rows.items()}


def at_offsets(model):
    return fixed(model.at_offsets(1, 0.99, {"obs": [-1, 0], "action": range(3)}))


def futures(model):
    transitions = model.transitions(1, 0.99)
    return {
        (i, gap): spelled(transitions[i] | {"future_obs": obs, "gap": gap})
        for i, (later, _) in model.futures("uniform", 1).items()
        for gap, obs in enumerate(later, 1)
    }


def relabelled(model):
    rows, transitions = {}, model.transitions(1, 0.99)
    for i, (later, _) in model.futures("uniform", 1).items():
        for goal in later:
            row = transitions[i] | {
                key: goals(transitions[i][key], goal) for key in ("obs", "next_obs")
            }
            rows[i, goal] = row | {"reward": transitions[i]["next_obs"] - goal, "relabelled": True}
    return rows


def sequences(length, burn_in=0, stride=1, pad=False, joined=False):
    def expected(model):
        rows = model.sequences(length, burn_in, stride, pad, joined)
        return fixed(
            {i: row | {"step_ids": model.step_ids(i, length, burn_in)} for i, row in rows.items()}
        )

    options = {"length": length, "burn_in": burn_in, "stride": stride, "pad": pad, "joined": joined}
    return Window(options | {"same_episode": True, "first_only": ["memory"]}, expected)


def streams(model):
    return fixed({i: row | {"step_ids": ids} for i, (row, ids) in model.streams(4, 1, 1).items()})


def pairs(model):
    single = model.transitions(1, 0.99)
    return {
        (i, partner): spelled(single[i]) | {"second": spelled(single[partner])}
        for gap in range(1, 5)
        for i, partner in model.pairs(gap, True).items()
    }


@dataclass
class Window:
    keywords: dict
    expected: object
    variant: object = lambda row: np.zeros_like(row["ids"])


HINDSIGHT = Hindsight(lambda achieved, goal, _: achieved - goal, share=1, terminated="stored")
WINDOWS = {
    "rows": Window({}, fixed),
    "transitions": Window({"n_step": 3, "gamma": 0.5}, lambda m: fixed(m.transitions(3, 0.5))),
    "offsets": Window({"offsets": {"obs": [-1, 0], "action": range(3)}}, at_offsets),
    "futures": Window({"future": "uniform"}, futures, lambda row: row["gap"]),
    "hindsight": Window(
        {"hindsight": HINDSIGHT}, relabelled, lambda row: row["obs"]["desired_goal"]
    ),
    "sequences": sequences(2, burn_in=1, stride=2),
    "padded sequences": sequences(3, pad="edge"),
    "joined sequences": sequences(3, burn_in=1, pad="terminated", joined=True),
    "streams": Window({"length": 4, "burn_in": 1, "stride": 1, "same_episode": False}, streams),
    "pairs": Window({"min_gap": 1, "max_gap": 4}, pairs, lambda row: row["second_ids"]),
}

# Sources


@dataclass
class Subject:
    """A source, with what its buffers hold."""

    source: object
    models: list
    shares: tuple | None = None  # or else the buffers are drawn from as one
    is_a_selection: bool = False

    def locate(self, batch, ids):
        """For these ids of a batch, their buffers and their ids there."""
        if hasattr(self.source, "local"):
            return ids % len(self.models), ids // len(self.models)
        return np.asarray(getattr(batch, "source", 0 * ids)), ids


def filled(stack, window, seed):
    if window == "rows":
        buffer = stack.enter_context(ReplayBuffer.create({"x": NUMBER}, **OPTIONS))
        return buffer, fill_with_rows(buffer, seed)
    buffer = stack.enter_context(TrajectoryBuffer.create(*STEP, extras=EXTRAS, **OPTIONS))
    return buffer, fill_with_steps(buffer, seed)


BUFFER, SHARES, AS_ONE, SHARDS = "A buffer", "`Mixture`", '`by="priority"`', "Ray's shards"
SELECTION = "A selection"
LOCAL = BUFFER, SELECTION, SHARES, AS_ONE


@contextlib.contextmanager
def subject_for(source, window):
    with contextlib.ExitStack() as stack:
        buffers, models = zip(*(filled(stack, window, seed) for seed in range(2)), strict=True)
        if source == BUFFER:
            yield Subject(buffers[0], models[:1])
        elif source == SELECTION:
            yield Subject(
                buffers[0].select(lambda rows: is_chosen(rows.ids)), models[:1], None, True
            )
        elif source == SHARES:
            yield Subject(Mixture(zip(buffers, (0.5, 0.5), strict=True)), models, (0.5, 0.5))
        else:
            yield Subject(Mixture(buffers, by="priority"), models)


# Calls. Each gives a list of batches or pairs.


def load(source, **keywords):
    with source.loader(DRAWS, timeout=PATIENCE, **keywords) as loader:
        return [next(loader)]


def go_through(source, **keywords):
    results = list(source.epoch(3, seed=0, **keywords))
    sizes = [in_halves(result)[0].size for result in results]
    assert set(sizes[:-1]) == {3} and sizes[-1], "it listed ids that have no window"
    return results


def take(source, out=None, **keywords):
    return [source.reader("oldest").take(99, partial=True, out=out, **keywords)]


def get(source, **keywords):
    return [source.get(range(99), partial=True, count=True, **keywords)]


def sampling(size=DRAWS, **options):
    return lambda source, **keywords: [source.sample(size, **options, **keywords)]


NEWEST = 20
CALLS = {
    "`sample`": sampling(),
    "`loader`": load,
    "`sample(batches=)`": sampling(DRAWS // 3, batches=3),
    "`sample(partial=True)`": sampling(partial=True),
    "`sample(newest=)`": sampling(newest=NEWEST),
    "`sample(replace=False)`": sampling(200, replace=False, partial=True),
    "`get`": get,
    "`epoch`": go_through,
    "`reader().take`": take,
}
EACH_ONCE = "`sample(replace=False)`", "`get`", "`epoch`", "`reader().take`"
SIZES = {"`get`": 99, "`reader().take`": 99, "`sample(replace=False)`": 200}  # that `out` needs


@dataclass
class Gap:
    calls: tuple
    sources: tuple
    error: type
    message: str
    reason: str


SEVERAL = SHARES, AS_ONE, SHARDS
GAPS = [
    Gap(
        ("`sample(newest=)`",),
        (SELECTION,),
        ValueError,
        "takes no newest=",
        "Its odds are kept for all of its rows. Prefer the newest with `half_life=`.",
    ),
    Gap(
        ("`reader().take`",),
        (SELECTION,),
        AttributeError,
        "'reader'",
        "A row may join a selection long after it was added. Follow the buffer, and filter.",
    ),
    Gap(
        ("`sample(newest=)`",),
        (AS_ONE, SHARDS),
        ValueError,
        "takes no newest=",
        "The rows of several buffers have no common order. With shares, it is for each buffer.",
    ),
    Gap(
        ("`sample(replace=False)`",),
        (AS_ONE, SHARDS),
        ValueError,
        "takes no replace=False",
        "Each row that is drawn would change the odds of the other buffers.",
    ),
    Gap(
        ("`get`",),
        (SHARES, AS_ONE),
        AttributeError,
        "'get'",
        "An id does not say which buffer it is from. Ask the buffer that `batch.source` names.",
    ),
    Gap(
        ("`get`",),
        (SHARDS,),
        AttributeError,
        "'get'",
        "A lost or slow shard is left out of a sample, but a `get` could not do without it. "
        "Collectors use `local().get`.",
    ),
    Gap(
        ("`epoch`", "`reader().take`"),
        SEVERAL,
        AttributeError,
        "'epoch'|'reader'",
        "They give each row once, which leaves no room for shares or priorities. Go through each "
        "buffer, or on each node through `local()`.",
    ),
]
READS_AHEAD = "`loader`", "`epoch`"  # and so takes no `out=`

# Destinations. Each takes a call that lacks only its destination.


def in_halves(result):
    return result if isinstance(result, tuple) else (result,)


def arrays_in(batch):
    return [a for _, a in with_paths(dict(batch))] + [getattr(batch, a) for a in batch._attributes]


def as_tensors(read, size):
    results = read(device="cpu")
    assert all(not isinstance(a, np.ndarray) for h in in_halves(results[0]) for a in arrays_in(h))
    return results


def as_on_a_gpu(direct_bytes):
    """The CPU stands in for it. It reads batches of so many bytes by itself, and is sent others."""

    def gather(read, size):
        with (
            mock.patch("shmreplay._reading.destinations.GATHERING_DEVICES", ("cpu",)),
            mock.patch("shmreplay._reading.gpu_gather.DIRECT_BYTES", direct_bytes),
        ):
            return read(device="cpu:0")  # a name that the handle has not met as the host's

    return gather


def refilling(device):
    def refill(read, size):
        (earlier,) = read()
        first = np.zeros(
            size or in_halves(earlier)[0].size, int
        )  # so each row is wrong until filled
        out = tuple(half.take(first).to(device) for half in in_halves(earlier))
        (result,) = read(out=out if len(out) > 1 else out[0])
        for ours, given in zip(in_halves(result), out, strict=True):
            for pair in zip(arrays_in(ours), arrays_in(given), strict=True):
                assert np.shares_memory(*map(np.asarray, pair))
        return [result]

    return refill


DESTINATIONS = {
    "arrays": lambda read, size: read(),
    "tensors": as_tensors,
    "a GPU that reads": as_on_a_gpu(0),
    "a GPU that is sent": as_on_a_gpu(2**60),
    "out": refilling(None),
    "out as tensors": refilling("cpu"),
}

# The comparison


def as_rows(subject, result):
    """One batch or pair as a tree of arrays with one leading axis, beside its buffers and ids."""
    batch, *second = (half.to(None) for half in in_halves(result))
    row = dict(batch)
    if isinstance(batch, SequenceBatch):
        own = subject.locate(batch, batch.step_ids)[1]
        row["step_ids"] = np.where(batch.step_ids < 0, -1, own)
    sources, ids = subject.locate(batch, batch.ids)
    about = {"sources": sources, "ids": ids, "probabilities": batch.probabilities}
    if second:
        row["second"] = dict(second[0])
        about["second_ids"] = subject.locate(second[0], second[0].ids)[1]
    return map_tree(lambda a: a.reshape(-1, *a.shape[ids.ndim :]), row | about), list(about)


class Expected:
    """For one subject and one window."""

    def __init__(self, subject, window):
        self.subject, self.window = subject, WINDOWS[window]
        each = [self.window.expected(model) for model in subject.models]
        rows = {(source, *key): row for source, own in enumerate(each) for key, row in own.items()}
        self.places = {key: place for place, key in enumerate(rows)}
        self.columns = map_tree(lambda *values: np.array(values), *rows.values())
        self.starts = sorted({key[:2] for key in rows})
        self.has_one_law = window != "pairs"  # their gap is drawn first; see test_mixture.py
        assert len(self.starts) > 4 * len(subject.models)

    def stored(self, source, newest=None):
        model = self.subject.models[source]
        ids = sorted(model) if isinstance(model, dict) else model.newest(model.rows)
        return ids[-newest:] if newest else ids

    def check(self, call, results):
        parts = [as_rows(self.subject, result) for result in results]
        found = map_tree(lambda *arrays: np.concatenate(arrays), *(rows for rows, _ in parts))
        variants = self.window.variant(found).tolist()
        about = {name: found.pop(name) for name in parts[0][1]}
        starts = list(zip(about["sources"].tolist(), about["ids"].tolist(), strict=True))
        places = [self.places[*start, v] for start, v in zip(starts, variants, strict=True)]
        assert [p for p, _ in with_paths(found)] == [p for p, _ in with_paths(self.columns)]
        for (path, ours), (_, theirs) in zip(
            with_paths(found), with_paths(self.columns), strict=True
        ):
            assert ours.shape == theirs[places].shape and np.allclose(
                ours, theirs[places], rtol=1e-6
            ), path
        self.check_odds(call, starts, about["probabilities"])

    def check_odds(self, call, starts, probabilities):
        newest, shares = NEWEST if "newest" in call else None, self.subject.shares
        stored = [self.stored(source, newest) for source in range(len(self.subject.models))]
        totals = [sum(map(mass_of, ids)) for ids in stored]
        odds = {
            (source, i): mass_of(i)
            * (shares[source] / totals[source] if shares else 1 / sum(totals))
            for source, i in self.starts
            if i in stored[source]
        }
        if self.subject.is_a_selection and call != "`get`":
            odds = {start: share for start, share in odds.items() if is_chosen(start[1])}
            if call != "`epoch`":  # whose probabilities are the buffer's, as are those of `get`
                odds = {start: share / sum(odds.values()) for start, share in odds.items()}
        assert np.allclose(probabilities, [odds[start] for start in starts], rtol=1e-5)
        if call in EACH_ONCE:
            assert sorted(starts) == list(odds)
        elif self.has_one_law:
            for source in range(len(stored)) if shares else [None]:
                own = {s: p for p, s in enumerate(s for s in odds if source in (None, s[0]))}
                assert_distributed([own[s] for s in starts if s in own], [odds[s] for s in own])


def cross(source, subject, window):
    """Makes every call into every destination. Each must be right, or be refused as GAPS says."""
    expected = Expected(subject, window)
    for call, function in CALLS.items():
        read = functools.partial(function, subject.source, **WINDOWS[window].keywords)
        if gap := gap_for(call, source):
            with pytest.raises(gap.error, match=gap.message):
                read()
            continue
        for destination, deliver in DESTINATIONS.items():
            if destination.startswith("out") and call in READS_AHEAD:
                with pytest.raises(TypeError, match="takes no 'out', since"):
                    read(out=object())
                continue
            try:
                expected.check(call, deliver(read, SIZES.get(call)))
            except Exception as error:
                error.add_note(f"{source}, {call}, {window}, {destination}")
                raise


def gap_for(call, source):
    return next((gap for gap in GAPS if call in gap.calls and source in gap.sources), None)


def table():
    def cell(call, source):
        return f"({GAPS.index(gap) + 1})" if (gap := gap_for(call, source)) else "✓"

    sources = *LOCAL, SHARDS
    lines = [["", *sources], ["---", *[":-:"] * len(sources)]]
    lines += [[call, *(cell(call, source) for source in sources)] for call in CALLS]
    notes = [f"{number}. {gap.reason}\n" for number, gap in enumerate(GAPS, 1)]
    return "".join([*(f"| {' | '.join(line)} |\n" for line in lines), "\n", *notes])


def page():
    return re.sub(f"(?s){MARKER}.*{MARKER}", lambda _: MARKER + table() + MARKER, PAGE.read_text())


if __name__ == "__main__":
    for source in LOCAL:
        for window in WINDOWS:
            with subject_for(source, window) as subject:
                cross(source, subject, window)
    PAGE.write_text(page())

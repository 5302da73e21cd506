"""Files that are something else, that claim too much, or that are damaged."""

import pickle
import time
import warnings
import zipfile

import h5py
import numpy as np
import pytest
import torch
from recorded import (
    EPISODES,
    PLAIN,
    advised,
    assert_episodes,
    flat,
    in_groups,
    loaded,
    quietly,
    warns_of,
    write,
)
from support import exhaustive, numbers, python, slow

from shmreplay import FormatError, ReplayBuffer, TrajectoryBuffer


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.ones(3), "b": np.ones(4)}, "equally long.*4 rows.*has 3"),
        ({"obs": np.ones(9), "actions": np.ones(9), "rewards": np.ones(2)}, "'rewards' has 2"),
        ({"a": np.array([Trap()])}, "not real numbers"),
        ({"a": np.array([1j])}, "not real numbers"),
        ({"safe": True, "version": 1, "data": np.array({"x": Trap()})}, "cpprb's.*pickle"),
        ({}, "no arrays"),
    ],
)
def test_what_is_no_table_is_refused(arrays, message, tmp_path):
    with pytest.raises(FormatError, match=message):
        ReplayBuffer.load(write(tmp_path / "d.npz", arrays))


@pytest.mark.parametrize(
    ("arrays", "problem"),
    [
        (flat(obs="states", action="actions", terminated="dones"), "episodes need 'obs'"),
        (flat(obs="obs", action="actions"), "no array says where episodes end"),
        (flat(obs="obs", action="actions", done="dones"), "nothing tells terminal states from"),
        ({n: np.ones((9, 4)) for n in ("obs", "actions", "dones")}, "one flag a row"),
    ],
)
def test_an_unknown_layout_is_listed_with_the_keys_to_pass(arrays, problem, tmp_path):
    with pytest.raises(FormatError, match=problem) as caught:
        TrajectoryBuffer.load(write(tmp_path / "d.h5", arrays))
    for name, array in arrays.items():
        assert f"{name!r}: {np.asarray(array).dtype} {np.shape(array)}" in str(caught.value)
    assert quietly(tmp_path / "d.h5", advised(caught.value)[0])


def test_other_kinds_of_file_are_called_what_they_are(tmp_path):
    (tmp_path / "lfs").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    (tmp_path / "pickled").write_bytes(pickle.dumps(Trap()))
    torch.save(Trap(), tmp_path / "saved")
    np.save(tmp_path / "one.npy", np.ones(3))
    for name, message in [
        ("lfs", "Git LFS pointer"),
        ("pickled", "a pickle, which is never opened"),
        ("saved", "torch.save wrote it"),
        ("one.npy", "one array"),
        ("", "holds no .npz or HDF5 file, only 'lfs', 'one.npy'"),
    ]:
        with pytest.raises(FormatError, match=message):
            TrajectoryBuffer.load(tmp_path / name)
    with numbers(4, 4) as buffer:
        buffer.save(tmp_path / "own.h5")
    with pytest.raises(FormatError, match="is a checkpoint; load it by its own path"):
        ReplayBuffer.load(tmp_path)


@pytest.mark.parametrize("locking", [None, True, False])
@pytest.mark.parametrize("mode", ["r", "a"])
def test_a_file_may_be_open_in_this_process(mode, locking, tmp_path):
    with numbers(4, 4) as buffer:
        buffer.save(tmp_path / "own.h5")
    with h5py.File(write(tmp_path / "d.h5", flat(**PLAIN)), mode, locking=locking) as file:
        assert_episodes(loaded(tmp_path / "d.h5"), EPISODES)
        assert file["reward"][0] == EPISODES[0]["reward"][0]  # it is still open
    with h5py.File(tmp_path / "own.h5", mode, locking=locking):
        assert len(ReplayBuffer.load(tmp_path / "own.h5")) == 4


def test_a_file_that_another_process_writes_is_not_called_damaged(tmp_path):
    code = "import h5py, os, sys; f = h5py.File(sys.argv[1], 'w', libver='latest'); f.flush(); "
    python(code + "os._exit(0)", tmp_path / "d.h5")
    with pytest.raises(FormatError, match="open for writing in another process"):
        ReplayBuffer.load(tmp_path / "d.h5")


@pytest.mark.parametrize("chunks", [None, (2,)])
def test_an_array_that_was_never_written_reads_as_its_fill_value(chunks, tmp_path):
    with h5py.File(write(tmp_path / "d.h5", {"x": np.arange(5)}), "a") as file:
        file.create_dataset("y", (5,), "f4", chunks=chunks, fillvalue=7)
    with warns_of("never written of 'y'"), ReplayBuffer.load(tmp_path / "d.h5") as rows:
        assert rows[:]["y"].tolist() == [7] * 5


def test_claimed_sizes_and_links_to_other_files_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "claim", "w") as archive, archive.open("a.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (10**9,)}
        )

    def doubling(file):
        for level in range(30):
            file[f"g{level}/a"] = file[f"g{level}/b"] = file.require_group(f"g{level + 1}")

    makers = {
        "sparse": lambda file: file.create_dataset("a", (10**9,), "f4", chunks=True),
        "unwritten": lambda file: file.create_dataset("a", (10**9,), "f4"),
        "hollow": lambda file: file.create_dataset("a", (10**15, 0), "f4"),
        "external": lambda file: file.create_dataset(
            "a", (4,), "u1", external=[(tmp_path / "claim", 0, 4)]
        ),
        "link": lambda file: file.update(a=h5py.ExternalLink("sparse", "a")),
        "cycle": lambda file: file.update(a=file["/"]),
        "doubling": doubling,
        "filtered": lambda file: file.create_dataset(
            "a", (4,), "u1", compression=32999, allow_unknown_filter=True
        ),
    }
    for name, make in makers.items():
        with h5py.File(tmp_path / name, "w") as file:
            make(file)
    for name in ["claim", *makers]:
        with pytest.raises(FormatError, match=name) as caught:
            ReplayBuffer.load(tmp_path / name)
        assert ("damaged" in str(caught.value)) == (name == "claim")


def loads_or_is_refused(path):
    """Quickly, as either kind of buffer, and with any `keys=` that a refusal advises."""
    started, errors = time.monotonic(), []
    for kind in TrajectoryBuffer, ReplayBuffer:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.simplefilter("ignore", UserWarning)
                with kind.load(path) as buffer:
                    buffer.check()
        except ValueError as error:
            errors.append(error)
            for keys in advised(error):
                try:
                    quietly(path, keys, kind)
                except ValueError as further:
                    if "cannot hold" not in str(further):
                        raise
    for error in errors:  # it names the file, or else a value that its field cannot hold
        assert str(path) in str(error) or "cannot hold" in str(error), error
    assert time.monotonic() - started < 10


ROUNDS = [40, slow(300), exhaustive(1500)]
NAMES = "obs observations obs/x obs/_index_0 image next_obs next_obs/x action actions action/y "
NAMES += "reward next/reward terminated dones timeouts is_first is_last is_terminal discount masks "
NAMES += "episode_id episode_ends infos/a metadata/w _ ids num_episodes lengths indices step_type"


@pytest.mark.parametrize("rounds", ROUNDS)
def test_any_names_shapes_and_dtypes_load_or_are_refused(rounds, tmp_path):
    rng = np.random.default_rng(rounds)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def odd(rows):
        shape = pick((), (0,), (rows,), (rows,), (rows, 1), (rows, 2), (rows + 1, 2), (rows, 0))
        values = rng.choice(pick([0], [0, 1], [0, 0, 0, 1], [-1, 5]), shape)
        return np.asarray(values).astype(pick("?", "u1", "i8", "f2", "f4", ">f8", "c8", "S2"))

    for round_ in range(rounds):
        usual = pick(["obs", "action", "reward", "dones"], ["obs", "action", "reward", "discount"])
        added, parts = rng.choice(NAMES.split(), rng.integers(4)).tolist(), []
        for rows in rng.integers(0, 5, pick(1, 3)).tolist():
            part = {name: rng.integers(0, 2, rows).astype("f4") for name in usual + added}
            parts.append(part | {name: odd(rows) for name in part if rng.random() < 0.1})
        (path := tmp_path / str(round_)).mkdir()
        if (shape := pick("", "episode_{}/", "w{}/", "_{}", "folder")) == "folder":
            for i, part in enumerate(parts):
                write(path / f"{i}.npz", part)
        elif shape == "_{}":
            write(
                path / "d.npz", {f"{n}_{i}": a for i, p in enumerate(parts) for n, a in p.items()}
            )
        else:
            write(path / "d.npz", in_groups(shape, parts))
        loads_or_is_refused(path if shape == "folder" else path / "d.npz")


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
@pytest.mark.parametrize("rounds", [25, pytest.param(600, marks=pytest.mark.slow)])
def test_scribbled_bytes_load_or_are_refused(rounds, suffix, tmp_path):
    path, rng = tmp_path / f"d{suffix}", np.random.default_rng(rounds)
    whole = np.fromfile(write(path, in_groups("episode_{}/", EPISODES[:2])), np.uint8)
    places = np.flatnonzero(whole)  # most of an HDF5 file is padding
    for _ in range(rounds):
        data = whole.copy()
        data[rng.choice(places, 2) + rng.integers(-1, 1, 2)] = rng.integers(0, 256, 2)
        data.tofile(path)
        loads_or_is_refused(path)

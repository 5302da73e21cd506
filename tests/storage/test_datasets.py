import zipfile

import h5py
import numpy as np
import pytest
from support import assert_same

from shmreplay import Field, FormatError, ReplayBuffer, TrajectoryBuffer

D4RL = {
    "actions": np.arange(7, dtype=np.float32)[:, None],
    "observations": np.float32([[0, 0], [1, 1], [2, 2], [10, 10], [11, 11], [20, 20], [21, 21]]),
    "rewards": np.arange(7.0),
    "terminals": np.array([0, 0, 1, 0, 0, 0, 0], bool),
    "timeouts": np.array([0, 0, 0, 0, 1, 0, 0], bool),
}


@pytest.fixture(params=[40, 100, 2**20], ids="blocks of {} bytes".format)
def any_blocks(request, monkeypatch):
    monkeypatch.setattr("shmreplay._storage.blocks.BLOCK_BYTES", request.param)


def test_a_d4rl_style_file_gives_its_fields(tmp_path, any_blocks):
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        for key, array in {**D4RL, "infos/qpos": np.ones((7, 3), ">f8")}.items():
            file.create_dataset(key, data=array, compression="gzip")
        file.update(
            {"metadata/algorithm": "SAC", "metadata/policy/weight": np.ones((9, 9)), "version": 2}
        )
    with ReplayBuffer.load(tmp_path / "d.hdf5", alpha=0.6) as buffer:
        assert_same(buffer[:], dict(sorted({**D4RL, "infos": {"qpos": np.ones((7, 3))}}.items())))
        assert buffer.capacity == 7 and buffer.fields["rewards"] == Field((), "float64")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_file_does_too_in_any_memory_order(save, tmp_path, any_blocks):
    save(tmp_path / "d.npz", **D4RL | {"observations": np.asfortranarray(D4RL["observations"])})
    with ReplayBuffer.load(tmp_path / "d.npz", capacity=4) as buffer:
        assert_same(buffer[:], {key: array[3:] for key, array in D4RL.items()})


def test_transitions_become_episodes(tmp_path, any_blocks):
    following = D4RL["observations"] + 1
    following[5] = 99  # which the next row does not start from
    for extra, observations in [
        ({}, [[0, 1, 2, 2], [10, 11], [20, 21]]),
        ({"next_observations": following}, [[0, 1, 2, 3], [10, 11, 12], [20, 99], [21, 22]]),
    ]:
        np.savez(tmp_path / "d.npz", **D4RL, **extra, q=-D4RL["rewards"])
        with TrajectoryBuffer.load(tmp_path / "d.npz") as buffer:
            episodes = list(buffer.episodes())
            buffer.check()
        assert [episode["obs"][:, 0].tolist() for episode in episodes] == observations
        assert [episode["terminated"][-1] for episode in episodes[:2]] == [True, False]
        assert all((episode["q"] == -episode["reward"]).all() for episode in episodes)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.ones(3), "b": np.ones(4)}, "equally long.*3 rows.*has 4"),
        ({"a": np.array([Trap()])}, "not real numbers"),
        ({"a": np.array(["text"])}, "not real numbers"),
        ({"ids": np.ones(3)}, "field 'ids'"),
        ({}, "no arrays"),
    ],
)
def test_what_is_no_table_is_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(FormatError, match=message):
        ReplayBuffer.load(tmp_path / "d.npz")


def test_claimed_sizes_and_links_to_other_files_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "claim", "w") as archive, archive.open("a.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f4", "fortran_order": False, "shape": (10**9,)}
        )
    makers = {
        "sparse": lambda file: file.create_dataset("a", (10**9,), "f4", chunks=True),
        "unwritten": lambda file: file.create_dataset("a", (10**9,), "f4"),
        "external": lambda file: file.create_dataset(
            "a", (4,), "u1", external=[(tmp_path / "claim", 0, 4)]
        ),
        "link": lambda file: file.update(a=h5py.ExternalLink("sparse", "a")),
        "cycle": lambda file: file.update(a=file["/"]),
    }
    for name, make in makers.items():
        with h5py.File(tmp_path / name, "w") as file:
            make(file)
    for name in ["claim", *makers]:
        with pytest.raises(FormatError, match=name):
            ReplayBuffer.load(tmp_path / name)

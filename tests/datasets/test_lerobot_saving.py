import errno
import json
import os

import numpy as np
import pandas as pd
import pytest
from recorded import warns_of
from robots import (
    EPISODE,
    FPS,
    IS_LAST,
    LENGTHS,
    ROWS,
    TOP,
    assert_frames,
    by_lerobot,
    in_order,
    pictures,
)
from support import assert_same, python, with_tmpfs

from shmreplay import EmptyError, Field, TrajectoryBuffer, lerobot
from shmreplay._lerobot import files, saving

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*each 'next.done' is a terminal state")
RANDOM = np.random.default_rng(0)
OBS = {
    "top": pictures(ROWS),
    "odd": np.moveaxis(pictures(ROWS)[:, :33, :35], -1, 1),
    "mask": RANDOM.integers(9, size=(len(ROWS), 32, 40), dtype="u1"),
    "depth": RANDOM.integers(9000, size=(len(ROWS), 32, 40, 1), dtype="u2"),
    "range": RANDOM.random((len(ROWS), 32, 40, 1), "f4"),
    "state": RANDOM.random((len(ROWS), 3), "f4"),
    "poses": RANDOM.random((len(ROWS), 2, 4, 4), "f4"),
}
EXTRAS = {"helped": ROWS % 3 == 0, "note": np.array([f"né {row}" for row in ROWS], object)}
ACTION, REWARD = RANDOM.random((len(ROWS), 2), "f4"), np.float32(ROWS / 4)
TERMINATED = IS_LAST & (EPISODE % 2 == 0)
NAMES = {key: f"observation.{'images.' * (key not in ('state', 'poses'))}{key}" for key in OBS}


def recorded(obs=OBS, extras=EXTRAS, capacity=99):
    def fields(arrays):
        return {
            key: Field(array.shape[1:], str if array.dtype == object else array.dtype)
            for key, array in arrays.items()
        }

    buffer = TrajectoryBuffer.create(fields(obs), Field(2), capacity, extras=fields(extras))
    for episode in range(len(LENGTHS)):
        rows = ROWS[episode == EPISODE]
        buffer.add_episode(
            {key: array[[*rows, 0]] for key, array in obs.items()},
            ACTION[rows],
            REWARD[rows],
            terminated=TERMINATED[rows[-1]],
            **{key: array[rows] for key, array in extras.items()},
        )
    return buffer


def loaded(folder):
    with warns_of(), TrajectoryBuffer.load(folder) as buffer:
        return in_order(buffer)


def channels_last(key):
    array = np.moveaxis(OBS[key], 1, -1) if key == "odd" else OBS[key]
    return array[..., None] if key == "mask" else array


@pytest.mark.parametrize("lossless", [False, True])
def test_a_saved_dataset_loads_again_with_the_same_values(lossless, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_BYTES_AT_ONCE", 100_000)
    monkeypatch.setattr(files, "_LATEST_START", 0.3)
    monkeypatch.setattr(files, "TABLE_MEGABYTES", 0)
    monkeypatch.setattr(files, "FILES_IN_A_CHUNK", 2)
    with recorded() as buffer, warns_of():
        lerobot.save(buffer, tmp_path / "d", fps=FPS, task="lift", lossless=lossless)
    batch = loaded(tmp_path / "d")
    assert list(batch["obs"]) == list(NAMES.values()) and set(batch["task"]) == {"lift"}
    for key, name in NAMES.items():
        errors = np.abs(np.float64(batch["obs"][name]) - channels_last(key))
        is_lossy = key in ("top", "odd") and not lossless
        assert errors.reshape(len(ROWS), -1).mean(1).max() <= 4 * is_lossy
    expected = {
        "action": ACTION,
        "reward": REWARD,
        "terminated": TERMINATED,
        "index": ROWS,
    } | EXTRAS
    assert_same({key: batch[key] for key in expected}, expected)
    assert len(list(tmp_path.glob("d/data/chunk-00[012]/*"))) == 5
    assert len(list(tmp_path.glob(f"d/videos/{TOP}/*/*"))) == 2 * (not lossless) and os.listdir(
        tmp_path
    ) == ["d"]


def test_statistics_and_tasks_are_as_lerobot_reads_them(tmp_path):
    tasks = np.array(["pick", "plaçe"], object)[EPISODE % 2]
    with recorded(extras={"task": tasks}) as buffer:
        with pytest.raises(ValueError, match="each step has its own"):
            lerobot.save(buffer, tmp_path / "d", fps=FPS, task="lift")
        lerobot.save(buffer, tmp_path / "d", fps=FPS)
    assert list(pd.read_parquet(tmp_path / "d/meta/tasks.parquet").index) == ["pick", "plaçe"]
    assert_same(loaded(tmp_path / "d")["task"], tasks)
    stats = json.loads((tmp_path / "d/meta/stats.json").read_text())
    expected = {"mean": ACTION.mean(0), "std": ACTION.std(0), "min": ACTION.min(0), "count": [25]}
    for name, values in (expected | {"q99": np.quantile(ACTION, 0.99, 0)}).items():
        np.testing.assert_allclose(stats["action"][name], values, 1e-5)
    colours = OBS["top"].mean((0, 1, 2)).reshape(3, 1, 1) / 255
    np.testing.assert_allclose(stats[TOP]["mean"], colours, atol=0.01)
    episodes = pd.read_parquet(tmp_path / "d/meta/episodes/chunk-000/file-000.parquet")
    np.testing.assert_allclose(episodes["stats/action/max"][2], ACTION[EPISODE == 2].max(0))


def test_a_selection_of_a_loaded_dataset_keeps_its_names(written, tmp_path):
    with TrajectoryBuffer.load(written()) as buffer, warns_of():
        lerobot.save(buffer.select({"index": [7, 20]}), tmp_path / "d", fps=FPS, lossless=True)
        expected = in_order(buffer).take(ROWS[np.isin(EPISODE, (2, 4))])
    batch = loaded(tmp_path / "d")
    assert list(batch) == list(expected) and batch["episode_index"].tolist() == [0] * 9 + [1] * 6
    same = "obs", "action", "reward", "terminated", "task", "timestamp"
    assert_same(*({key: each[key] for key in same} for each in (batch, expected)))


def test_the_metadata_has_the_robot_and_only_the_chosen_features(tmp_path):
    options = {"robot_type": "so101", "names": {"action": ["pan", "lift"]}}
    with recorded() as buffer:
        lerobot.save(buffer, tmp_path / "d", fps=FPS, fields=["obs.depth", "action"], **options)
    info = json.loads((tmp_path / "d/meta/info.json").read_text())
    depth, action, *others = info["features"].values()
    assert (info["robot_type"], action["names"], len(others)) == ("so101", ["pan", "lift"], 5)
    assert depth["info"] == {"is_depth_map": True, "depth_unit": "mm"}


def test_an_extra_with_an_endings_name_stays_an_extra(tmp_path):
    with recorded({"state": OBS["state"]}, {"is_terminal": ROWS == 0}) as buffer:
        lerobot.save(buffer, tmp_path / "d", fps=FPS)
    batch = loaded(tmp_path / "d")
    assert_same((batch["terminated"], batch["is_terminal"]), (TERMINATED, ROWS == 0))


def test_a_stack_of_three_grey_frames_is_no_colour_image(tmp_path):
    stacks = pictures(range(5))[..., 0][np.arange(3)[:, None] + np.arange(3)]
    with TrajectoryBuffer.create(Field(stacks.shape[1:], "u1"), Field(), 9, frame_stack=3) as b:
        b.add_episode(stacks, [0, 0], [0, 0], terminated=True)
        with warns_of("for plain numbers"):
            lerobot.save(b, tmp_path / "d", fps=FPS)
    assert_same(loaded(tmp_path / "d")["obs"]["observation.state"], stacks[:2])


def test_a_real_clock_is_kept_beside_lerobots(tmp_path):
    with recorded({"state": OBS["state"]}, {"timestamp": 1e9 + ROWS / 29}) as buffer:
        lerobot.save(buffer, tmp_path / "d", fps=29.97)
    batch = loaded(tmp_path / "d")
    assert_same(batch["timestamp_"], 1e9 + ROWS / 29)
    assert batch["timestamp"][1] == pytest.approx(1 / 29.97)


def test_an_episode_that_goes_while_it_is_read_is_left_out(tmp_path, monkeypatch):
    def write(video, images, write=files.VideoFiles.write):
        write(video, images)
        if (images == OBS["top"][8]).all():
            buffer.remove(buffer.ids()[8:9])

    monkeypatch.setattr(saving, "_BYTES_AT_ONCE", 1)
    monkeypatch.setattr(files.VideoFiles, "write", write)
    with recorded({"top": OBS["top"]}) as buffer, buffer.writer() as writer:
        writer.reset({"top": OBS["top"][0]})
        writer.step([0, 0], {"top": OBS["top"][0]}, 0, False, False, helped=True, note="")
        with warns_of("left out 10 steps"):
            lerobot.save(buffer, tmp_path / "d", fps=FPS)
    assert_frames(loaded(tmp_path / "d")["obs"], ROWS[EPISODE != 2], 4)


def test_what_cannot_be_written_is_refused_and_leaves_nothing(tmp_path):
    extras = {"a/b": Field(), "next.done": Field(), "tokens": Field((None,), "int32")}
    with TrajectoryBuffer.create(Field(), Field(), 9, extras=extras) as buffer:
        with pytest.raises(EmptyError):
            lerobot.save(buffer, tmp_path / "d", fps=FPS)
        values = {"a/b": [0], "next.done": [0], "tokens": [[1, 2]]}
        buffer.add_episode([0, 1], [0], [0], terminated=True, **values)
        for folder, options, error, message in (
            ("d", {"fields": ["a/b"]}, ValueError, "no slash"),
            ("d", {"fields": ["next.done"]}, ValueError, "already"),
            ("d", {"fields": ["tokens"]}, TypeError, "leave it out with fields="),
            ("d", {"names": {"state": ["x"]}}, ValueError, "no feature is 'state'"),
            ("d", {"names": {"observation.state": "x"}}, ValueError, "a str for each"),
            ("d", {"fps": 0}, ValueError, "fps"),
            (".", {}, FileExistsError, "choose a new folder"),
            ("no/d", {}, FileNotFoundError, "no/d"),
        ):
            with pytest.raises(error, match=message):
                lerobot.save(buffer, tmp_path / folder, **{"fps": 1, "fields": ["obs"]} | options)
    assert not os.listdir(tmp_path)


SAVE = """
    import os, sys, numpy as np, shmreplay.lerobot
    from shmreplay import Field, TrajectoryBuffer

    def save(side, dtype="u1"):
        noise = np.random.default_rng(0).integers(256, size=(40, side, side, 3)).astype(dtype)
        with TrajectoryBuffer.create(Field(noise.shape[1:], dtype), Field(), 99) as buffer:
            buffer.add_episode(noise, np.ones(39), np.ones(39), terminated=True)
            shmreplay.lerobot.save(buffer, f"{sys.argv[1]}/d", fps=30)
"""


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path):
    code = """
    for kind in (256, "u1"), (31, "f8"):
        try:
            save(*kind)
        except OSError as error:
            print(error.errno, error.filename == f"{sys.argv[1]}/d", os.listdir(sys.argv[1]))
    """
    result = python(SAVE + code, tmp_path, before=with_tmpfs(tmp_path, "64k"))
    assert result.stdout.splitlines() == [f"{errno.ENOSPC} True []"] * 2 and not result.stderr


def test_a_killed_save_leaves_no_dataset_and_the_next_clears_up(tmp_path):
    code = """
    shmreplay._lerobot.saving._Export.finish = lambda *_: os.kill(os.getpid(), 15)
    save(32)
    """
    assert python(SAVE + code, tmp_path, check=False).returncode == -15
    assert [name[0] for name in os.listdir(tmp_path)] == ["."]
    with recorded() as buffer:
        lerobot.save(buffer, tmp_path / "d", fps=FPS, fields=["obs.state", "action"])
    assert os.listdir(tmp_path) == ["d"] and not (tmp_path / "d/videos").exists()


def test_a_second_save_to_one_folder_is_refused_meanwhile(tmp_path, monkeypatch):
    def finish(dataset, robot_type, finish=saving._Export.finish):
        with pytest.raises(FileExistsError, match="another call is writing it"):
            lerobot.save(buffer, tmp_path / "d", fps=FPS)
        finish(dataset, robot_type)

    monkeypatch.setattr(saving._Export, "finish", finish)
    with recorded({"state": OBS["state"]}) as buffer:
        lerobot.save(buffer, tmp_path / "d", fps=FPS)
    assert_same(loaded(tmp_path / "d")["action"], ACTION)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("job", ["read", "train"])
def test_lerobot_reads_the_same_values_and_trains_on_them(job, tmp_path):
    obs = OBS if job == "read" else {key: OBS[key] for key in ("top", "state")}
    with recorded(obs) as buffer:
        lerobot.save(buffer, tmp_path / "d", fps=FPS, task="lift", lossless=job == "read")
    by_lerobot(job, tmp_path / "d")
    batch = loaded(tmp_path / "d")
    ours = batch["obs"] | dict(batch) | {"next.reward": batch["reward"], "next.done": IS_LAST}
    ours["next.truncated"] = IS_LAST & ~TERMINATED
    with np.load(tmp_path / "d.npz") as theirs:
        assert len(theirs) == len(obs) + 12
        for name, array in theirs.items():
            assert_same(ours[name], array)
    if job == "train":
        assert_same(loaded(tmp_path / "shorter")["action"], ACTION[EPISODE != 1])

import os
import shutil

import av
import numpy as np
import pytest
from recorded import warns_of
from robots import (
    CAMERAS,
    EPISODE,
    FRAME,
    IS_LAST,
    LENGTHS,
    ROWS,
    TABLE,
    TASKS,
    TOP,
    VIDEO,
    assert_frames,
    by_lerobot,
    change_info,
    change_table,
    in_order,
    numbers,
    pictures,
    write_video,
)
from support import assert_same, python

from shmreplay import Field, FormatError, ReplayBuffer, TrajectoryBuffer, read_log

POINTER = "version https://git-lfs.github.com/spec/v1\n"
pytestmark = pytest.mark.filterwarnings("ignore:(?s).*each 'next.done' is a terminal state")


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    ("codec", "rewards"), [("libx264", True), ("libsvtav1", False), (None, True)]
)
def test_every_frame_is_a_step(version, codec, rewards, written, any_blocks):
    if codec and codec not in av.codecs_available:
        pytest.skip("this PyAV reads AV1, but lacks the encoder that LeRobot uses")
    remarks = ["each 'next.done' is a terminal state"] * rewards
    with warns_of(*remarks), TrajectoryBuffer.load(written(version, codec, rewards)) as buffer:
        batch, lengths = in_order(buffer), [episode.size for episode in buffer.episodes()]
    columns, later = numbers(rewards), ROWS + ~IS_LAST
    for obs, rows in (batch.pop("obs"), ROWS), (batch.pop("next_obs"), later):
        assert_frames(obs, rows, 4 if codec else 0)
        assert list(obs) == [*CAMERAS, "observation.state", "observation.grid"]
        assert_same(tuple(obs.values())[2:], tuple(columns[name][rows] for name in list(obs)[2:]))
    ended = columns.pop("next.done", 0 * ROWS)
    expected = {"action": columns["action"], "reward": columns.pop("next.reward", 0 * ROWS)}
    expected |= {"discount": np.float32(0.99) * np.float32(1 - ended), "terminated": ended}
    expected |= {"task": np.array(TASKS)[EPISODE % 2], **dict(list(columns.items())[3:])}
    assert_same(batch, expected)
    assert tuple(lengths) == LENGTHS


def test_a_lerobot_folder_loads_with_each_option_and_as_rows(written, capsys):
    root, chunks = written(), {"action": range(3), f"obs.{TOP}": [-1, 0]}
    with TrajectoryBuffer.load(root, compress="jpeg", quality=95, capacity=12, progress=True) as b:
        assert b.fields["obs"][TOP] == Field((64, 80, 3), "uint8", compress="jpeg", quality=95)
        assert (
            "loading" in capsys.readouterr().err
            and not b.fields["obs"]["observation.grid"].compress
        )
        batch = in_order(b, offsets=chunks)
    assert batch["index"].tolist() == ROWS[-10:].tolist()
    assert_frames({TOP: batch["obs"][TOP][:, 0]}, (ROWS - (FRAME > 0))[-10:], 4)
    assert_same(batch["mask"]["action"][:, 1], ~IS_LAST[-10:])
    keys = {"obs": {"top": TOP, "arm": "observation.state"}, "action": "observation.state"}
    with TrajectoryBuffer.load(root, keys=keys, compress={"obs.top": "lz4"}, capacity=99) as buffer:
        assert buffer.restore(root, keys=keys) == len(ROWS)
        assert list(buffer.fields) == ["obs", "action", "reward", "terminated", "truncated"]
        batch = in_order(buffer)
        assert_same(batch["action"], batch["obs"]["arm"])
        assert buffer.fields["obs"]["top"].compress == "lz4" and not batch["terminated"].any()
    with warns_of(), ReplayBuffer.load(root) as rows:
        assert_frames(rows[:], ROWS, 4)
        assert_same(next(read_log(root, 99)), rows[:])


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def cut_after_its_index(root):
    write_video(root / VIDEO, pictures(range(13)), movflags="faststart")
    cut(root / VIDEO, 0.9)


DAMAGE = {
    f"lacks the file '{VIDEO}'": lambda root: (root / VIDEO).unlink(),
    "file-001.mp4' is cut short": lambda root: cut(root / VIDEO, 0.5),
    "rows of episode 3, so it is cut short": cut_after_its_index,
    "has 3 frames for the 4 rows": lambda root: write_video(root / VIDEO, pictures(range(12))),
    "does not match their times": lambda root: write_video(
        root / VIDEO, pictures(range(13)), fps=20
    ),
    r"of shape \(9, 32, 80, 3\)": lambda root: write_video(
        root / VIDEO, pictures(range(13))[:, :32].copy()
    ),
    "mp4' is cut short or damaged": lambda root: (root / VIDEO).write_text(
        "ffconcat version 1.0\nfile file-000.mp4\n"
    ),
    "file-001.parquet' is damaged": lambda root: cut(root / TABLE, 0.5),
    "should have 4 rows": lambda root: change_table(
        root / TABLE, "episode_index", lambda column: [*column[:-1], 3]
    ),
    r"shape \(3,\) in each row": lambda root: change_table(
        root / TABLE, "action", lambda column: [[1.0, 2.0], [1.0] * 4, *column[2:]]
    ),
    r"shape \(\) in each row": lambda root: change_table(
        root / TABLE, "next.reward", lambda column: [None, *column[1:]]
    ),
    "lacks task 7": lambda root: change_table(root / TABLE, "task_index", lambda c: [7] * len(c)),
    "lists 3 of 5 episodes": lambda root: (
        root / "meta/episodes/chunk-000/file-001.parquet"
    ).unlink(),
    "outside itself, '../": lambda root: change_info(
        root, lambda info: info.update(data_path=f"../{root.name}/{info['data_path']}")
    ),
    "outside itself, '/": lambda root: change_info(
        root, lambda info: info.update(video_path=str(root / VIDEO))
    ),
    "lacks the file '{file_index.real}'": lambda root: change_info(
        root, lambda info: info.update(video_path="{file_index.real}")
    ),
    f"lacks the file '{TABLE}', for episode 3": lambda root: (root / TABLE).unlink(),
    f"{TABLE}' is a Git LFS pointer": lambda root: (root / TABLE).write_text(POINTER),
    f"{VIDEO}' is a Git LFS pointer": lambda root: (root / VIDEO).write_text(POINTER),
    "is LeRobot 'v1.6'": lambda root: change_info(
        root, lambda info: info.update(codebase_version="v1.6")
    ),
    "info.json' lacks 'fps'": lambda root: change_info(root, lambda info: info.pop("fps")),
    "info.json' is damaged": lambda root: change_info(root, lambda info: info.update(features=[])),
    "json' is damaged": lambda root: cut(root / "meta" / "info.json", 0.5),
}


@pytest.mark.parametrize("message", DAMAGE, ids=range(len(DAMAGE)))
def test_damage_gets_a_clear_error_and_changes_nothing(message, written, tmp_path):
    DAMAGE[message](root := shutil.copytree(written(), tmp_path / "copy"))
    with pytest.raises(FormatError, match=message):
        TrajectoryBuffer.load(root)
    with TrajectoryBuffer.load(written(), capacity=99) as buffer:
        with pytest.raises(FormatError, match=message):
            buffer.restore(root)
        assert buffer.stats()["added"] == len(ROWS)


def test_an_image_outside_the_folder_or_of_another_kind_is_refused(written, tmp_path):
    root = shutil.copytree(written("v3.0", None, True), tmp_path / "copy")
    for cell, message in (
        ({"bytes": None, "path": "../secret.png"}, "outside itself"),
        ({"bytes": b"GIF89a", "path": ""}, "no PNG, JPEG or TIFF"),
        ({"bytes": b"\x89PNG\r\n\x1a\n", "path": ""}, "cut short|no PNG"),
    ):
        change_table(root / TABLE, TOP, lambda column, cell=cell: [*column[:-1], cell])
        with pytest.raises(FormatError, match=message):
            TrajectoryBuffer.load(root)


def test_links_are_followed_as_in_hugging_faces_cache(written, tmp_path):
    root = shutil.copytree(written(), tmp_path / "links", copy_function=os.symlink)
    with TrajectoryBuffer.load(root) as buffer:
        assert len(buffer) == len(ROWS)


def test_without_the_extra_it_says_what_to_install(written):
    code = (
        "import sys, shmreplay; sys.modules['av'] = None; shmreplay.ReplayBuffer.load(sys.argv[1])"
    )
    assert "pip install 'shmreplay[lerobot]'" in python(code, written(), check=False).stderr


def assert_as_its_loader_gives(root):
    offsets = {f"obs.{TOP}": [-2, 0], "obs.observation.state": [-1, 0, 3], "action": range(10)}
    with TrajectoryBuffer.load(root) as buffer:
        batch = in_order(buffer, offsets=offsets)
    ours = batch["obs"] | dict(batch) | {"next.reward": batch["reward"]}
    ours |= {f"{key.removeprefix('obs.')}_is_pad": ~batch["mask"][key] for key in offsets}
    with np.load(root.with_suffix(".npz")) as theirs:
        assert len(theirs) >= 16
        for name, array in theirs.items():
            assert_same((ours | {"next.done": batch["terminated"]})[name], array)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_what_lerobot_itself_writes_equals_what_it_reads(tmp_path):
    by_lerobot("write", tmp_path)
    roots = [path for path in tmp_path.iterdir() if path.is_dir()]
    assert len(roots) == 4
    for root in roots:
        assert len(list(root.glob("data/*/*.parquet"))) > 1
        assert len(list(root.glob(f"videos/{TOP}/*/*.mp4"))) not in (1, 6)
        assert_as_its_loader_gives(root)

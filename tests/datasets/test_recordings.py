"""The faults of real recordings: each test writes a small folder that has one."""

import ast
import io
import re
import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from recorded import warns_of
from robots import (
    CAMERAS,
    EPISODE,
    FPS,
    FRAME,
    IS_LAST,
    LENGTHS,
    ROWS,
    SIZE,
    TABLE,
    TOP,
    VIDEO,
    assert_frames,
    change_info,
    change_table,
    embedded,
    in_order,
    numbers,
    pictures,
    write_table,
    write_video,
)
from support import assert_same

from shmreplay import FormatError, ReplayBuffer, TrajectoryBuffer

WRIST, LIST = "observation.images.wrist", "meta/episodes/chunk-000/file-001.parquet"


@pytest.fixture
def copy_of(written, tmp_path):
    def copy(version="v3.0", codec="libx264", rewards=False):
        return shutil.copytree(written(version, codec, rewards), tmp_path / "copy")

    return copy


def steps(root, *phrases, **options):
    with warns_of(*phrases), TrajectoryBuffer.load(root, **options) as buffer:
        return in_order(buffer)


def assert_whole(root, *phrases, rows=ROWS, **options):
    batch = steps(root, *phrases, **options)
    assert_same(batch["action"], numbers()["action"][rows])
    assert_frames(batch["obs"], rows, 4)
    return batch


def advice(root, message, kind=TrajectoryBuffer):
    with pytest.raises(FormatError, match=message) as refusal:
        kind.load(root)
    return [ast.literal_eval(keys) for keys in re.findall(r"keys=(\{.*\})", str(refusal.value))]


def change_tables(root, change):
    for path in root.glob("data/*/*.parquet"):
        write_table(path, change(pq.read_table(path).to_pydict()))


def rename(root, names):
    def renamed(mapping):
        return {names.get(name, name): value for name, value in mapping.items()}

    change_tables(root, renamed)
    change_info(root, lambda info: info.update(features=renamed(info["features"])))


def with_take_between(root, start):
    """Three frames that no row has lie between episodes 2 and 3."""
    write_video(root / VIDEO, pictures([*range(6, 15), 40, 50, 60, *range(15, 19)]))
    change_table(root / LIST, f"videos/{TOP}/from_timestamp", lambda times: [start, times[1]])


def test_a_discarded_takes_frames_are_passed_over(copy_of):
    with_take_between(root := copy_of(), 12 / FPS)
    assert_whole(root)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    "clock",
    [
        lambda frame: (frame + 1) / FPS,
        lambda frame: (frame + 0.4 * (frame % 2)) / FPS,
        lambda frame: (frame + (frame > 1)) / FPS,
        lambda frame: 1.7e9 + frame / 27,
        lambda frame: frame * np.nan,
        lambda frame: frame // 3 * 3 / FPS,
    ],
    ids=["late start", "jitter", "a missed tick", "time of day", "none", "coarse"],
)
def test_with_a_frame_for_each_row_any_clock_will_do(version, clock, copy_of):
    root = copy_of(version)
    change_tables(root, lambda table: table | {"timestamp": clock(np.array(table["frame_index"]))})
    assert_whole(root)


def test_a_late_row_gets_no_frame_of_a_discarded_take(copy_of):
    with_take_between(root := copy_of(), 12 / FPS)
    late = np.float32((FRAME + (FRAME > 6)) / FPS)[:15]
    change_table(root / "data/chunk-000/file-000.parquet", "timestamp", lambda _: late)
    assert_whole(root)


def test_episodes_whose_frames_overlap_are_refused(copy_of):
    with_take_between(root := copy_of(), 7 / FPS)
    advice(root, "in episodes 2, 3, which episodes= can leave out.* 7 frames for the 9 rows")


def test_a_shared_video_that_lacks_a_frame_serves_none_of_its_episodes(copy_of):
    write_video((root := copy_of()) / VIDEO, pictures([6, *range(8, 19)]))
    with pytest.raises(FormatError, match="3 frames for the 4 rows of episode 3"):
        TrajectoryBuffer.load(root, episodes=[2])
    assert_whole(root, rows=ROWS[~np.isin(EPISODE, (2, 3))], episodes=[0, 1, 4])


def test_a_video_at_a_higher_rate_gives_the_frames_at_the_rows_times(copy_of):
    video = (root := copy_of("v2.1")) / f"videos/chunk-000/{TOP}/episode_000000.mp4"
    write_video(video, pictures([0, 40, 1, 50, 2, 60, 3, 70, 4, 80]), fps=2 * FPS)
    assert_whole(root)
    change_tables(root, lambda table: table | {"timestamp": [0.0] * len(table["index"])})
    advice(root, "10 frames for the 5 rows")


@pytest.mark.parametrize("keys_apart", [4, 250])
@pytest.mark.parametrize("workers", [1, 4])
def test_frames_that_are_stored_out_of_order_go_to_their_rows(
    keys_apart, workers, copy_of, monkeypatch
):
    monkeypatch.setattr("shmreplay._storage.blocks.BLOCK_BYTES", 10_000)  # two or three rows
    slowly = (np.int16(pictures([0])) + np.arange(13)[:, None, None, None] * 3).clip(0, 255)
    write_video(path := (root := copy_of()) / VIDEO, np.uint8(slowly), keys_apart=keys_apart)
    with av.open(str(path)) as file:
        assert (np.diff([packet.pts for packet in file.demux() if packet.size]) < 0).any()
        file.seek(0)
        expected = np.array([frame.to_ndarray(format="rgb24") for frame in file.decode()])
    assert_same(steps(root, episodes=[2, 3], workers=workers)["obs"][TOP], expected)
    assert_same(steps(root, episodes=[3], workers=workers)["obs"][TOP], expected[9:])


def test_rows_are_found_in_whichever_table_has_them(copy_of):
    table = pq.read_table(path := (root := copy_of()) / TABLE)
    pq.write_table(table[:6], path)
    pq.write_table(table[6:], path.with_name("file-007.parquet"))
    change_table(root / LIST, "data/file_index", lambda _: [0, 99])
    assert_whole(root)


def test_what_lerobot_never_looks_at_may_be_wrong(copy_of):
    def spoil(info):
        info |= {"total_episodes": 9, "chunks_size": None, "codebase_version": "v3.1"}
        info["features"][TOP]["shape"] = [3, 480, 640]
        info["features"]["action"] = {"dtype": "object", "shape": [7]}
        info["features"]["effort"] = {"dtype": "float32", "shape": [2]}

    change_info(root := copy_of(), spoil)
    change_table(root / LIST, f"videos/{TOP}/to_timestamp", lambda _: [0.0, 0.0])
    change_table(root / LIST, "length", lambda _: [4, 7])
    change_tables(root, lambda t: t | {"grip": t["index"], "seen": [[0] * n for n in t["index"]]})
    (root / "meta/tasks.parquet").unlink()
    remarks = "another length for episode 4", "'effort'", "left out 'seen'", "left out 'task'"
    assert_same(assert_whole(root, *remarks)["grip"], ROWS)


def test_version_2_has_its_files_found_by_their_numbers(copy_of):
    root = copy_of("v2.1")
    template = "videos/chunk-{episode_index:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    change_info(root, lambda info: info.update(video_path=template))
    table = root / "data/chunk-001/episode_000002.parquet"
    shutil.copy(table, table.with_name("episode_000009.parquet"))  # a take that is not listed
    change_table(table, "episode_index", lambda column: [7] * len(column))  # before it was renamed
    assert_whole(root)
    write_video(root / f"videos/chunk-001/{TOP}/episode_000002.mp4", pictures(range(40, 52)))
    advice(root, "12 frames for the 9 rows")


def test_rows_with_no_task_number_have_their_episodes_task(copy_of):
    change_tables(root := copy_of("v2.1"), lambda t: {k: t[k] for k in t if k != "task_index"})
    (path := root / "meta/episodes.jsonl").write_text(path.read_text().replace("[]", '["fold"]'))
    assert list(steps(root, "'task_index'")["task"]) == ["fold"] * len(ROWS)


def test_a_bad_line_is_named(copy_of):
    lines = (path := (root := copy_of("v2.1")) / "meta/episodes.jsonl").read_text().splitlines()
    path.write_text("\n".join([*lines[:2], "", lines[2][:-3], *lines[3:]]))
    advice(root, "line 4 of 'meta/episodes.jsonl' is damaged")


@pytest.mark.parametrize("kind", [TrajectoryBuffer, ReplayBuffer])
def test_a_camera_with_no_files_gets_keys_that_work(kind, copy_of):
    shutil.rmtree((root := copy_of()) / "videos" / WRIST)
    (keys,) = advice(root, f"'{WRIST}' is .*lacks the file", kind)
    with warns_of(*[WRIST] * (kind is TrajectoryBuffer)), kind.load(root, keys=keys) as buffer:
        batch = in_order(buffer)
    obs = batch.get("obs", batch)
    assert TOP in obs and WRIST not in obs and "task" in batch
    assert_frames(obs, ROWS, 4)


def test_only_the_chosen_cameras_and_episodes_are_opened(copy_of, monkeypatch):
    root, opened, real = copy_of("v2.1"), set(), open
    monkeypatch.setattr("builtins.open", lambda f, *a, **k: opened.add(str(f)) or real(f, *a, **k))
    keys = {"obs": {TOP: TOP}, "action": "action"}
    assert_whole(root, rows=ROWS[np.isin(EPISODE, (0, 3))], keys=keys, episodes=[3, 0])
    files = {name.rpartition("/")[2] for name in opened if "episode_0" in name}
    assert files == {f"episode_00000{n}.{kind}" for n in (0, 3) for kind in ("mp4", "parquet")}
    assert not [name for name in opened if WRIST in name]


def test_converters_names_have_their_roles(copy_of):
    names = {TOP: "image", WRIST: "wrist_image", "observation.state": "state", "action": "actions"}
    names |= {"observation.grid": "next.grid", "next.reward": "reward", "next.done": "is_terminal"}
    rename(root := copy_of("v3.0", None, True), names)
    batch, columns = steps(root, "'image', 'wrist_image', 'state' form it"), numbers()
    assert list(batch["obs"]) == ["image", "wrist_image", "state"] and "next.grid" in batch
    found = batch["action"], batch["reward"], batch["terminated"]
    assert_same(found, tuple(columns[name] for name in ("action", "next.reward", "next.done")))
    rename(root, {"actions": "actions.joint", "next.grid": "actions.grip"})
    assert list(steps(root, "form it")["action"]) == ["actions.grip", "actions.joint"]


def test_done_at_a_time_limit_is_in_doubt_only_with_rewards(copy_of):
    root = copy_of("v3.0", None, True)
    change_tables(root, lambda table: table | {"next.done": IS_LAST[table["index"]]})
    with pytest.raises(FormatError, match="'time_limit': '9'"):
        TrajectoryBuffer.load(root, episodes=[2])
    limited = steps(root, keys={"time_limit": "9"})
    assert_same(limited["terminated"], IS_LAST & (np.take(LENGTHS, EPISODE) < 9))
    assert steps(root, episodes=[2], keys={"reward": "none"})["terminated"][-1]


def test_colours_are_true_in_bt_709(copy_of):
    video = (root := copy_of("v2.1")) / f"videos/chunk-000/{TOP}/episode_000001.mp4"
    planes = np.repeat(np.uint8([80, 112, 198]), np.prod(SIZE)).reshape(3, *SIZE)  # (200, 40, 40)
    with av.open(str(video), "w") as file:
        options = {"crf": "0", "x264-params": "colormatrix=bt709"}
        stream = file.add_stream("libx264", FPS, options=options)
        stream.height, stream.width, stream.pix_fmt = *SIZE, "yuv444p"
        file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")) + stream.encode())
    assert np.abs(steps(root, episodes=[1])["obs"][TOP] - np.array([200, 40, 40])).max() <= 2


def test_depth_in_a_video_becomes_millimetres(copy_of):
    root, shades = copy_of("v2.1"), np.arange(np.prod(SIZE), dtype="u2").reshape(SIZE) % 4096
    with av.open(str(root / f"videos/chunk-000/{TOP}/episode_000001.mp4"), "w") as file:
        options = {"x265-params": "lossless=1:log-level=none"}
        stream = file.add_stream("libx265", FPS, options=options)
        stream.height, stream.width, stream.pix_fmt = *SIZE, "gray12le"
        plane = (frame := av.VideoFrame(*SIZE[::-1], "gray12le")).planes[0]
        plane.update(np.pad(shades, [(0, 0), (0, plane.line_size // 2 - SIZE[1])]))
        file.mux(stream.encode(frame) + stream.encode())
    assert_same(steps(root, episodes=[1])["obs"][TOP][0, ..., 0], shades)
    details = {"is_depth_map": True, "video.depth_min": 1, "video.depth_max": 5, "video.shift": 0}
    change_info(root, lambda info: info["features"][TOP].update(info=details))
    depth = steps(root, episodes=[1], compress="jpeg")["obs"][TOP][0, ..., 0]
    assert depth.dtype == np.uint16 and np.abs(depth - 1000 * 5 ** (shades / 4095)).max() < 0.51


@pytest.mark.parametrize(("dtype", "kind", "unit"), [("u2", "PNG", "mm"), ("f4", "TIFF", "m")])
def test_depth_in_the_tables_is_exact(dtype, kind, unit, copy_of):
    root = copy_of("v3.0", None)
    depths = np.random.default_rng(0).integers(9000, size=(len(ROWS), *SIZE)).astype(dtype)
    change_tables(root, lambda t: t | {TOP: [embedded(depths[i], kind) for i in t["index"]]})
    details = {"is_depth_map": True, "depth_unit": unit}
    change_info(root, lambda info: info["features"][TOP].update(info=details))
    assert_same(steps(root)["obs"][TOP][..., 0], depths * (1000 if unit == "m" else 1))


def test_jpegs_in_the_tables_are_not_encoded_again(copy_of):
    root, cells = copy_of("v3.0", None), [embedded(image, "JPEG") for image in pictures(ROWS)]
    change_tables(root, lambda table: table | {TOP: [cells[i] for i in table["index"]]})
    expected = np.array([Image.open(io.BytesIO(cell["bytes"])) for cell in cells])
    with TrajectoryBuffer.load(root) as buffer:
        assert [buffer.fields["obs"][name].compress for name in CAMERAS] == ["jpeg", None]
        assert_same(in_order(buffer)["obs"][TOP], expected)
    change_table(root / TABLE, TOP, lambda _: list(map(embedded, expected[15:])))
    with TrajectoryBuffer.load(root) as mixed:
        assert not mixed.fields["obs"][TOP].compress
        assert_same(in_order(mixed)["obs"][TOP], expected)


def test_an_episode_that_is_listed_twice_is_refused(copy_of):
    change_table((root := copy_of()) / LIST, "episode_index", lambda _: [3, 3])
    advice(root, "lists an episode twice")

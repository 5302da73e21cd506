import contextlib
import random
import signal
import subprocess
import sys

import pytest
from support import PATIENCE, dead, die, eventually, numbers, path_of, python, slow

from shmreplay import Field, ReplayBuffer, TrajectoryBuffer, read_log
from shmreplay._cli import main
from shmreplay._config import parse as config_file

TEXT = """\
capacity: 1000
alpha: 0.6
fields:
  obs: &frame {shape: [4, 2], dtype: float32, store_as: float16}
  next_obs: {<<: *frame, compress: lz4, ratio: 2}
  on: bool
  reward:
  inner:
    shape: {shape: 3}
limiter: {samples_per_insert: 8, min_size: 10, tolerance: 100}
"""
FIELDS = {
    "obs": Field((4, 2), store_as="float16"),
    "next_obs": Field((4, 2), store_as="float16", compress="lz4", ratio=2),
    "on": Field((), "bool"),
    "reward": Field(),
    "inner": {"shape": Field((3,))},
}
NUMBERS = "capacity: 100\nfields: {x: int64}\n"


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "buffer.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "buffer.yaml"

    handler = signal.getsignal(signal.SIGTERM)
    yield write
    signal.signal(signal.SIGTERM, handler)


SPELLINGS = {
    "plain": TEXT,
    "bom and crlf": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "utf-16": TEXT.encode("utf-16"),
    "document marker and comments": "---\n# hello\n" + TEXT.replace("0.6", ".6  # why not"),
    "tuple": TEXT.replace("[4, 2]", '"(4, 2)"'),
    "tabs after colons": TEXT.replace(": ", ":\t"),
    "trailing tab": TEXT.replace("0.6", "0.6\t"),
    **{
        number: TEXT.replace("1000", number)
        for number in ("1e3", "1_000", "1.0E+3", "'1000'", "01000", "1000.0")
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_ordinary_spelling_gives_the_same_buffer(spelling, config):
    with ReplayBuffer.from_config(config(SPELLINGS[spelling])) as buffer:
        assert (buffer.capacity, buffer.fields, buffer._layout.alpha) == (1000, FIELDS, 0.6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("alpha", "alhpa", "line 2: unknown key 'alhpa'; did you mean 'alpha'"),
        ("dtype", "dtpe", "line 4: unknown key 'dtpe'; did you mean 'dtype'"),
        ("min_size", "minsize", "did you mean 'min_size'"),
        ("alpha: 0.6", "capacity: 5", "line 2: expected each key once"),
        ("0.6", "0,6", "line 2: alpha: expected a number"),
        ("0.6", "-1", "alpha: expected 0 to 10"),
        ("1000", "1.000", "two ways"),
        ("1000", "1e999999999", "finite"),
        ("capacity: 1000", "", "'capacity' is missing"),
        ("bool", "boolean", "line 6: dtype: expected one of"),
        ("  on", "\ton", "line 6.*indent with spaces"),
        ("alpha: 0.6", "frame_stack: 4", "for a TrajectoryBuffer"),
        ("alpha: 0.6", "autosave: nowhere/a.h5", "folder"),
        ("0.6", "!!python/object/apply:os.abort []", "line 2"),
        ("0.6", "[" * 5000, "nest(ed too deeply|ing depth)"),
        ("{shape: 3}", "&loop {a: *loop}", "deep"),
        (TEXT, "", "empty"),
        (TEXT, "#" * 300_000, "at most 256 KiB"),
    ],
    ids=range(18),
)
def test_a_mistake_is_named_with_its_file_and_line(old, new, message, config):
    with pytest.raises(ValueError, match=f"buffer.yaml: .*{message}"):
        ReplayBuffer.from_config(config(TEXT.replace(old, new)))


@pytest.mark.parametrize("tries", [200, slow(1000)])
def test_a_fuzzed_config_gives_only_clear_errors(tries, config):
    rng, refused = random.Random(0), 0
    scraps = [
        *":-[]{},&*!|>'\"#%@\t\n\0 ",
        "<<: ",
        "1e30",
        "9" * 5000,
        "*frame",
        "null",
        "? ",
        "nan",
        "\\U99999999",
    ]
    for _ in range(tries):
        at = rng.randrange(len(TEXT))
        path = config(TEXT[:at] + rng.choice(scraps) + TEXT[at + rng.randrange(4) :])
        try:
            config_file.read_config(path)
        except ValueError as error:
            refused += str(error).startswith(str(path)) or -1000
    assert refused > 0.3 * tries
    bomb = "fields:\n  a0: &a0 {x: {}}\n" + "".join(
        f"  a{i + 1}: &a{i + 1} {{{', '.join(f'k{k}: *a{i}' for k in range(9))}}}\n"
        for i in range(12)
    )
    with pytest.raises(ValueError, match="at most 1024 fields"):
        config_file.read_config(config(bomb))


def test_episodes_have_a_config_too(config):
    text = "observation: [2, 3]\naction: int64\nframe_stack: 2\ncapacity: 9\nextras: {q: }\n"
    with TrajectoryBuffer.from_config(config(text)) as buffer:
        assert (buffer.fields["obs"], buffer.fields["q"]) == (Field((2, 3)), Field())


@pytest.mark.parametrize("rule", ["at_rows: 5", "every_rows: 5", "every_seconds: 0.05"])
def test_autosave_saves_when_it_is_due(rule, config, tmp_path):
    def saved():
        with contextlib.suppress(FileNotFoundError), ReplayBuffer.load(tmp_path / "a.h5") as loaded:
            return len(loaded)

    with ReplayBuffer.from_config(
        config(NUMBERS + f"autosave: {{path: a.h5, at_exit: no, {rule}}}")
    ) as buffer:
        buffer.extend(range(5))
        eventually(lambda: saved() == 5)
        buffer.extend(range(5))
        if "every" in rule:
            eventually(lambda: saved() == 10)
    assert saved() == (10 if "every" in rule else 5)


@pytest.mark.parametrize(
    "ending", ["", "os.kill(os.getpid(), 15); time.sleep(60)"], ids=["exit", "sigterm"]
)
def test_a_program_saves_at_exit(ending, config, tmp_path):
    code = f"""
        import os, sys, time, shmreplay
        shmreplay.ReplayBuffer.from_config(sys.argv[1]).add(7)
        {ending}
    """
    assert python(code, config(NUMBERS + "autosave: a.h5"), check=False).stderr == ""
    assert ReplayBuffer.load(tmp_path / "a.h5")[0]["x"] == 7


def test_serve_holds_the_buffer_and_resumes_from_its_autosave(config, name, tmp_path):
    path = config(NUMBERS + f"name: {name}\nload: a.h5\nautosave: a.h5\nrecord: run.log\n")
    for run, stop in enumerate([signal.SIGTERM, signal.SIGHUP]):
        command = ["env", "--default-signal", sys.executable, "-m", "shmreplay", "serve", path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout.readline() == f"serving {name}: {2 * run} of 100 rows\n"
                for x in (2 * run, 2 * run + 1):
                    ReplayBuffer.attach(name).add(x)
                server.send_signal(stop)
                assert server.wait(PATIENCE) == 0
            finally:
                server.kill()
    assert ReplayBuffer.load(tmp_path / "a.h5")[:]["x"].tolist() == [0, 1, 2, 3]
    assert [
        next(read_log(tmp_path / log, 9))["x"].tolist() for log in ("run.log", "run.1.log")
    ] == [[0, 1], [2, 3]]


def test_the_save_command_rescues_an_abandoned_buffer_and_leaves_it(name, start, tmp_path):
    dead(start(lambda: (numbers(4, 3, name=name), die())))
    assert main(["save", name, str(tmp_path / "no" / "a.h5")]) == 1
    assert main(["save", name, str(tmp_path / "a.h5")]) == 0
    path_of(name).unlink()
    assert len(ReplayBuffer.load(tmp_path / "a.h5")) == 3


@pytest.mark.parametrize("quote", ["", "'", '"'])
@pytest.mark.parametrize("space", ["\t", " \t "])
def test_spaces_within_a_value_are_kept_as_they_are(space, quote, config, tmp_path):
    text = NUMBERS + f"path:{space}{quote}my{space}ring{quote}{space}# a comment\n"
    ReplayBuffer.from_config(config(text)).close()
    assert (tmp_path / f"my{space}ring").exists()


@pytest.mark.parametrize("line", ["path: caf\xe9", "fields: {caf\xe9: }", "# caf\xe9 au lait"])
def test_text_in_an_unknown_encoding_is_refused_with_its_line(line, config):
    with pytest.raises(ValueError, match="line 2: .* save the file as UTF-8"):
        ReplayBuffer.from_config(config(f"capacity: 9\n{line}".encode("cp1252")))


def test_a_dtype_may_be_one_of_numpys_codes(config):
    with ReplayBuffer.from_config(config("capacity: 9\nfields: {a: '?', b: <f2}")) as buffer:
        assert buffer.fields == {"a": Field((), "bool"), "b": Field((), "float16")}


@pytest.mark.parametrize("shape", ["[null, 3]", "[~, 3]", "[None, 3]", "(None, 3)"])
def test_a_config_may_have_fields_of_any_length(shape, tmp_path):
    lines = ["capacity: 4", "fields:", "  points:", f"    shape: {shape}", "  said: str"]
    (path := tmp_path / "c.yaml").write_text("\n".join([*lines, "  blob: {dtype: bytes}"]))
    with ReplayBuffer.from_config(path) as buffer:
        expected = Field((None, 3)), Field((), str), Field((), bytes)
        assert tuple(buffer.fields.values()) == expected


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("name:\u00a0run", "no-break space"),
        ("name: run\u00a0", "no-break space"),
        ("fields: {x:\u00a03}", "no-break space"),
        ("limiter:\n\u00a0\u00a0min_size: 1", "no-break space"),
        ("limiter:\n\tmin_size: 1", "not tabs"),
        ("name: [run]\n```", "Markdown"),
    ],
    ids=range(6),
)
def test_what_pasting_has_brought_into_a_line_is_named(lines, cause, config):
    with pytest.raises(ValueError, match=cause):
        ReplayBuffer.from_config(config(f"capacity: 9\n{lines}\nseed: 1\n"))

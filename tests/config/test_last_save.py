"""The save on closing survives signals, and its failure costs no row."""

import re
import signal
import textwrap

import pytest
from support import eventually, path_of, python

from shmreplay import Field, ReplayBuffer
from shmreplay._cli import main
from shmreplay._shm.names import Name, opened, remove_if_abandoned

PROGRAM = """
import multiprocessing, os, shutil, signal, sys, h5py, shmreplay
signal.signal(signal.SIGINT, signal.default_int_handler)
def run():
    global buffer
    buffer = shmreplay.ReplayBuffer.from_config("buffer.yaml")
    buffer.extend(range(5))
{}
{}
"""
ENDINGS = {
    "close": "run(); buffer.close(); print('went on')",
    "exit": "run()",
    "child": "child = multiprocessing.get_context('fork').Process(target=run)\n"
    "child.start(); child.join(); sys.exit(child.exitcode)",
}


@pytest.fixture
def folder(tmp_path, name):
    (tmp_path / "out").mkdir()
    autosave = "autosave: {path: out/a.h5, compression: gzip}"
    (tmp_path / "buffer.yaml").write_text(f"name: {name}\ncapacity: 9\nfields: {{x: }}\n{autosave}")
    return tmp_path


def run(folder, mishap, ending):
    code = PROGRAM.format(textwrap.indent(textwrap.dedent(mishap), "    "), ENDINGS[ending])
    return python(code, cwd=folder, check=False)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("ending", ENDINGS)
def test_signals_wait_for_the_last_save(ending, number, folder, name):
    mishap = f"""
        create = h5py.Group.create_dataset
        def signalled(*arguments, **options):
            signal.raise_signal({int(number)})
            return create(*arguments, **options)
        h5py.Group.create_dataset = signalled
    """
    result = run(folder, mishap, ending)
    assert ReplayBuffer.load(folder / "out" / "a.h5")[:]["x"].tolist() == [0, 1, 2, 3, 4]
    assert "went on" not in result.stdout and not path_of(name).exists()
    if number == signal.SIGTERM and ending != "child":
        assert (result.returncode, result.stderr) == (143, "")


@pytest.mark.parametrize("ending", ENDINGS)
def test_if_the_last_save_fails_the_rows_are_kept_and_the_exit_says_so(ending, folder, name):
    result = run(folder, "shutil.rmtree('out')", ending)
    (kept,) = set(re.findall(r"shmreplay save (\S+) FILE", result.stderr))
    try:
        assert result.returncode == 1 and "No such file" in result.stderr
        ReplayBuffer.create({"x": Field()}, 9, name=name).close()  # as a restart would
        ReplayBuffer.attach(kept).close()
        with opened(Name.of(kept)) as fd:
            assert not remove_if_abandoned(Name.of(kept), fd)  # which is what gc does to each
        assert main(["save", kept, str(folder / "rescued.h5")]) == 0
    finally:
        assert main(["rm", kept]) == 0
    assert ReplayBuffer.load(folder / "rescued.h5")[:]["x"].tolist() == [0, 1, 2, 3, 4]


def test_autosave_outlives_any_error(tmp_path, monkeypatch, caplog):
    save, errors = ReplayBuffer.save, [TypeError("a library's surprise")]

    def fail_once(*arguments, **options):
        if errors:
            raise errors.pop()
        save(*arguments, **options)

    monkeypatch.setattr(ReplayBuffer, "save", fail_once)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("shmreplay._config.services._RETRY", 0)
    text = "capacity: 9\nfields: {x: }\nautosave: {path: a.h5, every_seconds: 0.01}"
    (tmp_path / "buffer.yaml").write_text(text)
    with ReplayBuffer.from_config(tmp_path / "buffer.yaml"):
        eventually((tmp_path / "a.h5").exists)
    assert "surprise" in caplog.text

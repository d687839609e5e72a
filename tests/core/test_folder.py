"""`Folder`: order, damage, failures, other processes, and writers on other machines."""

import copy
import errno
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from mpcore import Checkpoint, CheckpointError, ConfigError, Folder
from mpcore.checkpoint import container, partials, schema
from mpcore.checkpoint.folder import destination
from mpcore.checkpoint.tensor import Stored, from_numpy
from tests.core.test_checkpoint import rewrite_header
from tests.core.test_cli import flip_last_byte, run  # noqa: F401
from tests.folders import disk_is_full, writes_held
from tests.signals import at_line, handled_by, lines_of


def save(path, extra=None, weight=None):
    tensor = weight or from_numpy(np.arange(4.0))
    with container.about(path, "save"), destination(path) as put:
        put(*schema.flatten(schema.Contents("test", {"w": schema.Entry(tensor)}, {}, [], extra)))


def filled(path, extras, **options):
    folder = Folder(path, **options)
    for extra in extras:
        save(folder, extra)
    folder.wait()
    return folder


def held(folder):
    return [Checkpoint.read(path).extra for path in sorted(Path(folder).iterdir())]


@pytest.mark.parametrize("background", [True, False])
def test_the_order_is_that_of_the_saves_whatever_the_clock_says(tmp_path, background):
    folder = filled(tmp_path / "a" / "b", [5, 9, 7, 2], background=background)
    for age, path in enumerate(sorted(Path(folder).iterdir())):
        os.utime(path, (0, 1000 - age))
    assert (held(folder), Checkpoint.read(folder).extra, Checkpoint.read(folder.latest).extra) == ([9, 7, 2], 2, 2)
    folder.latest.rename(Path(folder, "mpcore-999999.safetensors"))
    assert filled(folder, [1], keep=1).latest.name == "mpcore-1000000.safetensors"
    assert held(folder) == [1]


def test_an_empty_or_missing_folder_has_nothing_to_load(tmp_path):
    for folder in (Folder(tmp_path), Folder(tmp_path / "absent")):
        assert folder.latest is folder.wait() is None
        with pytest.raises(CheckpointError, match="has no checkpoint"):
            Checkpoint.read(folder)
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_refused():
    for keep in (0, -1, 1.5, True, None, "3"):
        with pytest.raises(ConfigError, match="keep"):
            Folder("a", keep=keep)
    for path in (None, "", "a\0", __file__):
        with pytest.raises(ConfigError, match="path"):
            Folder(path)
    with pytest.raises(ConfigError, match="background"):
        Folder("a", background="no")


def test_files_that_are_not_its_own_stay(tmp_path):
    save(tmp_path / "best.safetensors", "best")
    data = (tmp_path / "best.safetensors").read_bytes()
    for name in ("mpcore-1.safetensors", "mpcore-0000001.safetensors", "mpcore-000001.safetensors.bak", "x-000001"):
        (tmp_path / name).write_bytes(data)
    (tmp_path / "mpcore-000001.safetensors").write_text("Only the name is like ours.")
    (tmp_path / "mpcore-000002.safetensors").symlink_to("best.safetensors")
    (tmp_path / "mpcore-000003.safetensors").mkdir()
    (other := tmp_path / f".other.{'0' * 16}.partial").touch()
    os.utime(other, (0, 0))
    before = set(tmp_path.iterdir())
    latest = filled(tmp_path, range(3), keep=1).latest
    assert set(tmp_path.iterdir()) == before | {latest}
    assert (tmp_path / "best.safetensors").read_bytes() == data


@pytest.mark.parametrize("seed", range(8))
def test_under_any_damage_the_newest_whole_files_stay_and_are_loaded(tmp_path, seed):
    draw, whole = random.Random(seed), {}
    folder = Folder(tmp_path, keep=(keep := draw.randint(1, 3)))
    for count in range(12):
        save(folder, count)
        whole = dict([*whole.items(), (folder.latest, count)][-keep:])
        assert all(path.exists() for path in whole)
        assert min(tmp_path.iterdir()) == min(whole) or len(whole) < keep
        if draw.random() < 0.5:
            whole.pop(victim := draw.choice(list(whole)))
            draw.choice([flip_last_byte, lambda path: os.truncate(path, 99)])(victim)
            os.utime(victim, (0, count))  # The clock's ticks are coarse.
        if folder.latest in whole:
            assert Checkpoint.read(folder).extra == count
        elif whole:
            with pytest.warns(UserWarning, match=rf"Went back to .*{max(whole).name}.* '{folder.latest.name}': "):
                assert Checkpoint.read(folder).extra == whole[max(whole)]
        else:
            with pytest.raises(CheckpointError, match="no whole checkpoint"):
                Checkpoint.read(folder)
        folder = draw.choice([folder, Folder(tmp_path, keep=keep)])


def test_only_damage_is_a_reason_to_go_back(tmp_path):
    latest = (folder := filled(tmp_path, [1, 2])).latest
    denied = mock.patch.object(container.Reader, "verify", side_effect=OSError(errno.EACCES, "Permission denied"))
    with denied, pytest.raises(CheckpointError, match="Permission denied"):
        Checkpoint.read(folder)
    rewrite_header(latest, lambda header: header["__metadata__"].update(version="3"), checksum=False)
    with pytest.warns(UserWarning, match="Went back"):
        Checkpoint.read(folder)
    rewrite_header(latest, lambda header: None)
    with pytest.raises(CheckpointError, match="newer mpcore"):
        Checkpoint.read(folder)


def test_a_write_is_of_the_state_at_the_call_and_all_wait_for_it(tmp_path):
    folder, values, extra = filled(tmp_path, ["old"], keep=1), np.ones(3), {"order": np.arange(2), "seen": [1]}
    for look in (lambda: Checkpoint.read(Folder(tmp_path).latest), lambda: Checkpoint.read(tmp_path)):
        before = folder.latest
        with writes_held(then=0.05):
            save(folder, extra, from_numpy(values))
            values += 1
            extra["order"] += 1
            extra["seen"].append(2)
            assert before.exists()
        found = look()
        assert (found.weights["w"] + 1 == values).all()
        assert (found.extra["order"] + 1 == extra["order"]).all()
        assert [*found.extra["seen"], 2] == extra["seen"]


def test_it_holds_one_copy_and_lets_go_of_it(tmp_path):
    weights = [from_numpy(np.ones(size, np.uint8)) for size in (4_000_000, 5_000_000, 5_000_000)]
    tracemalloc.start()
    folder = Folder(tmp_path)
    for weight in weights:
        save(folder, weight=weight)
    folder.wait()
    for thread in threading.enumerate():
        thread.join() if thread.name == "mpcore-save" else None
    del folder
    now, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert now < 1e6 < 5e6 < peak < 6e6


@pytest.mark.parametrize("call", [Folder.wait, save])
def test_a_failed_write_is_raised_once_and_costs_no_old_file(tmp_path, call):
    folder = filled(tmp_path, ["old"], keep=1)
    with disk_is_full():
        save(folder, "lost")
        assert held(folder.latest.parent) == ["old"]
    with pytest.warns(UserWarning, match="Went back.*No space left"):
        assert Checkpoint.read(folder).extra == "old"
    with pytest.raises(CheckpointError, match=r"background write of 'mpcore-000002.*No space left"):
        call(folder)
    assert held(filled(folder, ["new"], keep=1)) == ["new"]


def test_a_refused_save_leaves_nothing(tmp_path):
    with pytest.raises(CheckpointError, match="changed from shape"):
        save(Folder(tmp_path), weight=Stored("F32", (2,), lambda: np.zeros(1)))
    with pytest.raises(CheckpointError, match="background=False"):
        save(Folder(tmp_path), weight=Stored("F32", (2**58,), pytest.fail))
    with disk_is_full(), pytest.raises(CheckpointError, match="No space left"):
        save(Folder(tmp_path, background=False))
    assert not list(tmp_path.iterdir())


def test_a_handler_may_save_at_any_line_of_a_save_or_a_wait(tmp_path):
    def work(folder):
        save(folder, 1)
        save(folder, 2)
        folder.wait()

    for line in lines_of(lambda: work(Folder(tmp_path / "count")), 25)[:-1]:
        folder = Folder(tmp_path / str(line))
        with handled_by(signal.SIGTERM, lambda *_, folder=folder: filled(folder, [3])):
            at_line(line, lambda: signal.raise_signal(signal.SIGTERM), lambda folder=folder: work(folder))
        assert sorted(held(folder)) == [1, 2, 3]


def test_threads_may_share_it_and_a_copy_is_the_same_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with writes_held():
        save(folder := Folder("a", keep=99), -1)
        copies = [folder, folder, copy.deepcopy(folder), pickle.loads(pickle.dumps(folder))]
    monkeypatch.chdir(tmp_path.parent)
    threads = [threading.Thread(target=save, args=(each, k)) for k, each in enumerate(copies)]
    for call in (threading.Thread.start, threading.Thread.join):
        list(map(call, threads))
    assert sorted(held(folder.latest.parent)) == [-1, 0, 1, 2, 3]


PROGRAM = """
import atexit, multiprocessing, os, resource, sys, threading
import numpy as np, mpcore
from mpcore.checkpoint import container

saved = mpcore.Checkpoint.read("seed")
atexit.register(saved.write, mpcore.Folder("late"))

def fail(name):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, resource.RLIM_INFINITY))
    saved.write(mpcore.Folder(name))

pieces, begun, go = container.pieces, threading.Event(), threading.Event()
def slowly(array):
    if threading.current_thread().name == "mpcore-save":
        begun.set()
        go.wait()
    return pieces(array)
container.pieces = slowly
saved.write(folder := mpcore.Folder("forked"))
begun.wait()
if not (child := os.fork()):  # It neither waits for its parent's write, nor adds to it.
    atexit.unregister(saved.write)
    sys.exit()
os.waitpid(child, 0)
go.set()
folder.wait()
(worker := multiprocessing.get_context("fork").Process(target=fail, args=["in a worker"])).start()
worker.join()
go.clear()
threading.Timer(0.1, go.set).start()
saved.write(mpcore.Folder("last"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_the_end_of_a_process_waits_and_reports_and_a_fork_does_neither(tmp_path):
    def errors(program):
        variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONWARNINGS": "ignore"}
        options = {"cwd": tmp_path, "env": variables, "capture_output": True, "text": True, "timeout": 60}
        return subprocess.run([sys.executable, "-c", program], **options).stderr.splitlines()

    save(tmp_path / "seed", "seed")
    (line,) = errors(PROGRAM)
    assert "in a worker" in line
    assert [held(tmp_path / name) for name in ("forked", "last", "late")] == [["seed"]] * 3
    (line,) = errors(PROGRAM.split("pieces, ")[0].replace("atexit.register", "") + "fail('full')")
    assert line.startswith(f"mpcore: Cannot save '{tmp_path / 'full'}'")
    assert "File too large" in line


def elsewhere(target, age=0):
    """The partial file of a process on another machine, whose id no process here has."""
    path = target.with_name(f".{target.name}.{'0' * 12}-999999999-{age:08x}.partial")
    path.touch()
    os.utime(path, (0, time.time() - age))
    return path


@pytest.mark.skipif(sys.platform == "win32", reason="it has no flock")
def test_where_locks_do_nothing_a_save_removes_only_what_is_known_to_be_abandoned(path, monkeypatch):
    def meanwhile():
        save(path, "inner")
        return np.zeros(1, np.float32)

    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    live, slow, _ = (elsewhere(path, age) for age in (0, 3600, 86400))
    save(path, "outer", Stored("F32", (1,), meanwhile))
    assert (Checkpoint.read(path).extra, set(path.parent.iterdir())) == ("outer", {path, live, slow})


def test_another_machines_write_is_waited_for_and_cleared_up_if_it_died(tmp_path):
    save(tmp_path / "theirs", "theirs")
    partial = elsewhere(first := tmp_path / "mpcore-000001.safetensors")
    finish = threading.Timer(0.1, lambda: ((tmp_path / "theirs").rename(first), partial.unlink()))
    finish.start()
    assert Folder(tmp_path).latest == first
    finish.join()
    dead = elsewhere(tmp_path / "mpcore-000002.safetensors", partials.STALLED_AFTER + 1)
    assert filled(tmp_path, [3], keep=2).latest.name == "mpcore-000003.safetensors"
    assert dead.exists()
    assert held(filled(tmp_path, [4], keep=2)) == [3, 4]


def test_the_command_line_takes_a_folder(run, tmp_path):  # noqa: F811
    folder = filled(tmp_path / "job", [{"step": 1}, {"step": 2}])
    assert (run("inspect", "job", "--json").json["extra"], run("verify", "job").code) == ({"extra.step": 2}, 0)
    flip_last_byte(folder.latest)
    shown, verified = run("inspect", "job").out, run("verify", "job", "--json")
    assert "step=1" in shown
    assert "'mpcore-000002.safetensors': tensor 'weights/w' is damaged" in shown
    assert (verified.code, [each["ok"] for each in verified.json["files"]]) == (1, [True, False])
    assert run("diff", "job", "job/mpcore-000001.safetensors").code == 0

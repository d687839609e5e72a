"""Signals, threads and memory that moves find a Gluon run before a step or a load, or after it."""

import signal
import sys
import threading
from contextlib import contextmanager

import mxnet as mx
import numpy as np
import pytest
from mxnet import nd

import mpcore
import mpcore.mxnet as mp
from tests.contract import random_arrays
from tests.on_mxnet.driver import MASTERS, Driver, Run, Weights, policy, trainer_for
from tests.signals import handled_by

SHAPES = {"a": (2, 3), "b": (3,)}
START, GRADIENTS = random_arrays(SHAPES, 0), random_arrays(SHAPES, 1)
CHANGES = {
    "fused step": lambda run, folder: run.trainer.step(1),
    "generic update": lambda run, folder: run.trainer.update(1),
    "load": lambda run, folder: run.load(folder / "later"),
    "load_states": lambda run, folder: run.trainer.load_states(folder / "later"),
    "load_parameters": lambda run, folder: run.net.load_parameters(str(folder / "later.params")),
    "wrap": lambda run, folder: mp.wrap(run.net, run.trainer, precision=policy("stochastic")),
}
EACH_CHANGE = pytest.mark.parametrize("change", CHANGES)


def begin(change="fused step", optimizer="adam"):
    """A run with fp16 weights that has taken one step, and has the gradients for another."""
    run = Driver("generic" if "generic" in change else "numba").start(START, optimizer, precision=policy("copy"))
    run.step(GRADIENTS)
    run.backward(GRADIENTS)
    return run


@pytest.fixture
def folder(tmp_path):
    (run := begin()).step(GRADIENTS)
    run.step(START)
    run.save(tmp_path / "later")
    run.net.save_parameters(str(tmp_path / "later.params"))
    return tmp_path


def checkpoint(run, folder):
    run.save(path := folder / f"of {threading.get_ident()}")
    return path.read_bytes()


@contextmanager
def at_calls(chosen, action):
    """Take `action` as the `chosen` calls into mpcore begin. Yields a list that gets one entry for each call."""
    calls = []

    def trace(frame, *_):
        is_ours = frame.f_globals.get("__name__", "").startswith("mpcore.")
        # Python drops an exception that comes in a finalizer, or while it closes a generator.
        if is_ours and frame.f_code.co_name not in ("_free", "<genexpr>"):
            calls.append(frame.f_code.co_name)
            if len(calls) in chosen:
                action()

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield calls
    finally:
        sys.settrace(earlier)


@contextmanager
def interrupted():
    with handled_by(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        yield


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def rehearse(change, folder, moments):
    """The checkpoints before and after an undisturbed `change`, and `moments` in it, more of them near its end."""
    before = checkpoint(run := begin(change), folder)
    with at_calls((), None) as calls:
        CHANGES[change](run, folder)
    after = checkpoint(run, folder)
    assert before != after
    left = [*np.linspace(8, len(calls) - 1, moments // 2), *np.geomspace(8, len(calls) / 4, moments // 2)]
    return before, after, sorted({len(calls) - int(n) for n in left})


@EACH_CHANGE
def test_a_handler_that_saves_finds_the_run_before_or_after(change, folder):
    before, after, moments = rehearse(change, folder, 20)
    run, found = begin(change), []
    with (
        handled_by(signal.SIGTERM, lambda *_: found.append(checkpoint(run, folder))),
        at_calls(moments, lambda: signal.raise_signal(signal.SIGTERM)),
    ):
        CHANGES[change](run, folder)
    assert len(found) == len(moments)
    assert set(found) <= {before, after}
    assert checkpoint(run, folder) == after


@EACH_CHANGE
def test_ctrl_c_leaves_the_run_before_or_after(change, folder):
    before, after, moments = rehearse(change, folder, 10)
    for moment in moments:
        run = begin(change)
        with interrupted(), at_calls([moment], ctrl_c):
            CHANGES[change](run, folder)
        assert checkpoint(run, folder) in (before, after), moment


@pytest.mark.parametrize("change", ["fused step", "generic update", "load"])
def test_another_thread_finds_the_run_before_or_after(change, folder):
    before, after, moments = rehearse(change, folder, 8)
    run, found, readers = begin(change), [], []

    def read():
        found.append((run.stats.steps, run.masters(), checkpoint(run, folder))[-1])

    def start_reader():
        readers.append(threading.Thread(target=read))
        readers[-1].start()
        readers[-1].join(0.03)

    with at_calls(moments, start_reader):
        CHANGES[change](run, folder)
    for reader in readers:
        reader.join()
    assert len(found) == len(moments)
    assert set(found) <= {before, after}
    assert checkpoint(run, folder) == after


class Calling(mx.optimizer.Adam):
    """Runs `hook` after each parameter's update."""

    hook = staticmethod(lambda: None)

    def update(self, *arguments):
        super().update(*arguments)
        self.hook()


def test_a_step_that_a_second_ctrl_c_cut_short_is_refused_until_a_load(path):
    (run := begin("generic", Calling())).save(path)
    run.trainer.optimizer.hook = lambda: (ctrl_c(), ctrl_c())
    with interrupted():
        run.trainer.step(1)
    del run.trainer.optimizer.hook
    for call in (lambda: run.trainer.step(1), lambda: run.trainer.save_states(path), lambda: mp.save(path, run.net)):
        with pytest.raises(mpcore.CheckpointError, match="half way"):
            call()
    run.load(path)
    run.step(GRADIENTS)
    assert run.stats.steps == 2


def test_the_optimizer_may_read_in_its_update_but_not_save(tmp_path):
    def read():
        seen.append((reading.stats.steps, reading.masters()))
        with pytest.raises(mpcore.CheckpointError, match="half way"):
            reading.save(tmp_path / "torn")

    seen, (reading, quiet) = [], (begin("generic", Calling()) for _ in range(2))
    reading.trainer.optimizer.hook = read
    for run in (reading, quiet):
        run.step(GRADIENTS)
    assert [steps for steps, _ in seen] == [1, 1]
    assert checkpoint(reading, tmp_path) == checkpoint(quiet, tmp_path)


class Decaying(mx.lr_scheduler.LRScheduler):
    """It moves on whenever it is asked."""

    def __call__(self, count):
        self.base_lr *= 0.9
        return self.base_lr


@pytest.mark.parametrize("wrapped", [True, False], ids=["wrapped", "plain"])
def test_saves_change_nothing_whether_or_not_they_are_interrupted(wrapped, tmp_path):
    def build():
        trainer = trainer_for(net := Weights(START), "adam", lr_scheduler=Decaying())
        (run := Run(net, mp.wrap(net, trainer, precision=policy("copy")) if wrapped else trainer)).step(GRADIENTS)
        return run

    saving, quiet = build(), build()
    with at_calls((), None) as calls:
        checkpoint(saving, tmp_path)
    for moment in range(1, len(calls) * 9 // 10, len(calls) // 12):
        with interrupted(), at_calls([moment], ctrl_c):
            checkpoint(saving, tmp_path)
    for run in (saving, quiet):
        run.step(GRADIENTS)
    assert checkpoint(saving, tmp_path) == checkpoint(quiet, tmp_path)


def replace_states(run):
    states = run.trainer._updaters[0].states
    states.update({index: state.copy() for index, state in states.items()})


MOVES = {
    "reset_ctx": lambda run: run.net.collect_params().reset_ctx(mx.cpu(1)),
    "reset_ctx of one": lambda run: run.net.b.reset_ctx(mx.cpu(0)),
    "cast and back": lambda run: [run.net.cast(dtype) for dtype in ("float16", "float32")],
    "set_data": lambda run: run.net.a.set_data(nd.ones((2, 3))),
    "initialize": lambda run: run.net.a.initialize(mx.init.One(), force_reinit=True),
    "grad_req": lambda run: run.net.collect_params().setattr("grad_req", "write"),
    "states": replace_states,
}


@pytest.mark.parametrize("master", MASTERS)
@pytest.mark.parametrize("move", MOVES)
def test_kernels_write_only_to_the_arrays_that_are_in_use(move, master):
    def arrays():
        return [fused.net.a.data(), fused.net.b.data(), *fused.trainer._updaters[0].states.values()]

    options = {"precision": policy(master), "lr": 0.5, "momentum": 0.5}  # Powers of two, so that both round alike.
    fused, generic = (Driver(path).start(START, **options) for path in ("numba", "generic"))
    for run in (fused, generic):
        run.step(GRADIENTS)
    earlier = arrays()
    for run in (fused, generic):
        MOVES[move](run)
    values = [array.asnumpy() for array in earlier]
    for run in (fused, generic):
        run.step(GRADIENTS)
    np.testing.assert_equal(fused.masters(), generic.masters())
    for array, before, now in zip(earlier, values, arrays(), strict=True):
        assert np.array_equal(array.asnumpy(), before) == (array is not now)

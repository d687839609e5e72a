"""The wrapped trainer as a Gluon trainer: contexts, gradients, the engine, and what it refuses."""

import copy
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd

import mpcore
import mpcore.mxnet as mp
from mpcore.mxnet._optimizer import MixedTrainer
from tests.contract import INF, fixed
from tests.on_mxnet.driver import MASTERS, Driver, Run, Weights, policy, trainer_for
from tests.test_docs import code_of
from tests.test_imports import files_of, private_names
from tests.test_package import assert_pinned, members
from tests.test_reference import assert_documented, assert_in_reference, public

ROOT = Path(__file__).parents[2]
BOTH = pytest.mark.parametrize("master", MASTERS)
TWO = [mx.cpu(0), mx.cpu(1)]
start = Driver("numba").start


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )


def test_the_surface_is_pinned():
    assert_pinned("mpcore.mxnet", members(MixedTrainer))


def test_the_surface_is_documented():
    assert_documented(found := public("mpcore.mxnet", MixedTrainer))
    assert_in_reference("mpcore.mxnet", found)


def test_no_module_uses_anothers_private_members():
    """Those of MXNet are allowed: it has no other way in, and will not change again."""
    folder = Path(mx.__file__).parent
    sources = [*folder.glob("gluon/**/*.py"), *folder.glob("optimizer/*.py"), *folder.glob("ndarray/ndarray.py")]
    theirs = {name for file in sources for name in re.findall(r"\b_\w+", file.read_text(encoding="utf-8"))}
    found = {file.name: private_names(file) for file in files_of("mxnet")}
    assert "_data" in found["_weight.py"]
    assert not {f"{file}: {name}" for file, names in found.items() for name in names - theirs}


def test_wrap_gives_a_trainer_and_patches_nothing():
    net = Weights({"w": [1]})
    plain = trainer_for(net, "adam")
    before = dict(vars(plain)), set(vars(plain.optimizer))
    run = Run(net, mp.wrap(net, plain, precision=fixed(8)))
    run.step({"w": [1]})
    assert isinstance(run.trainer, gluon.Trainer)
    assert run.trainer.optimizer is plain.optimizer
    assert (vars(plain), set(vars(plain.optimizer))) == before
    run.trainer.set_learning_rate(0.5)
    assert pickle.loads(pickle.dumps(plain.optimizer)).lr == 0.5


def test_the_batch_size_divides_once_and_before_the_clip(backend):
    run = backend.start({"w": [0, 0]}, precision=fixed(1024), clip_norm=1, lr=1.0)
    run.step({"w": [2, 0]}, batch_size=4)
    assert run.masters()["w"].tolist() == [-0.5, 0]
    run.step({"w": [12, 16]}, batch_size=4)
    assert run.stats.grad_norm == 5
    assert run.masters()["w"] == pytest.approx([-1.1, -0.8])


@pytest.mark.parametrize("split", [False, True], ids=["step", "allreduce-update"])
@BOTH
def test_contexts_are_summed_and_skip_together(master, backend, split):
    run = backend.start({"w": [0]}, precision=policy(master), contexts=TWO, lr=1.0, momentum=0.5)
    for second in (2, INF, 2):
        run.backward({"w": [1]}, TWO[0])
        run.backward({"w": [second]}, TWO[1])
        if split:
            run.trainer.allreduce_grads()
        (run.trainer.update if split else run.trainer.step)(1)
        run.net.w.zero_grad()
    assert [run.weights(0)["w"], run.weights(1)["w"]] == [-7.5, -7.5]
    assert (run.stats.steps, run.stats.scale, run.trainer.optimizer.num_update) == (2, 4, 2)


@BOTH
def test_an_overflow_after_the_reduction_skips_every_context(master, backend):
    run = backend.start({"w": [0]}, precision=policy(master), contexts=TWO)
    for context in TWO:
        run.backward({"w": [1]}, context)
    run.trainer.allreduce_grads()
    run.net.w.grad(TWO[1])[:] = np.nan
    run.trainer.update(1)
    assert (run.weights(0)["w"], run.weights(1)["w"], run.stats.overflowed) == (0, 0, ("w",))


@BOTH
def test_edited_gradients_count_on_every_context(master, backend):
    run = backend.start({"a": [0], "b": [0]}, precision=policy(master, 1024), contexts=TWO, lr=1.0)
    for context in TWO:
        run.backward({"a": [1], "b": [INF]}, context)
    gradients = run.trainer.gradients()
    assert (gradients["a"].dtype, gradients["a"].asscalar()) == (np.float32, 2)
    gradients["a"] *= 1e-12
    gradients["b"] = nd.ones(1)
    run.trainer.step(1)
    assert (run.masters()["a"], run.weights(1)["b"]) == (np.float32(-2e-12), -1)


@pytest.mark.parametrize("precision", [*map(policy, MASTERS), "fp32"], ids=[*MASTERS, "fp32"])
def test_a_backward_pass_after_an_edit_adds_to_it(precision):
    run = start({"w": [0]}, precision=precision, lr=1.0)
    run.backward({"w": [4]})
    run.trainer.gradients()["w"][:] = 1
    run.step({"w": [2]})
    assert run.masters()["w"] == -3


@pytest.mark.parametrize("look", [False, True])
@BOTH
def test_zero_grad_abandons_a_window(master, look):
    run = start({"w": [0]}, precision=policy(master, 1), lr=1.0)
    for gradient in (2048, 1, 1):
        run.backward({"w": [gradient]})
    if look:
        assert run.net.w.grad().asscalar() == run.trainer.gradients()["w"].asscalar() == 2050
    run.net.collect_params().zero_grad()
    run.step({"w": [2048]}, {"w": [1]})
    assert run.masters()["w"] == -2049


@BOTH
def test_frozen_and_stale_parameters_stay_put(master, backend):
    run = backend.start({"a": [0], "b": [1.0001], "c": [0]}, precision=policy(master), lr=1.0, wd=0.5)
    run.net.b.grad_req = "null"
    run.backward({"a": [1], "b": [1]})
    with pytest.raises(UserWarning, match=r"'c' on cpu\(0\) has not been updated"):
        run.trainer.step(1)
    assert (run.stats.steps, run.masters()["a"]) == (0, 0)
    run.trainer.step(1, ignore_stale_grad=True)
    assert run.masters() == {"a": -1, "b": np.float32(1.0001), "c": 0}
    run.net.b.grad_req = "write"
    run.step({"a": [0], "b": [0], "c": [0]})
    assert run.masters()["b"] == np.float32(1.0001) / 2


def test_the_step_waits_for_queued_readers_and_writers(backend):
    run = backend.start({"w": np.ones(1000)}, precision="fp32", lr=1.0)
    for step in range(3):
        slow = nd.ones((400, 400))
        for _ in range(5):
            slow = nd.dot(slow, slow) / 400
        before = nd.broadcast_mul(run.net.w.data(), slow[0, :1])
        run.step({"w": np.ones(1000)})
        assert (before.asnumpy() == 1 - step).all()
        assert (run.weights()["w"] == -step).all()


@BOTH
def test_state_follows_a_change_of_context_and_of_precision(master, backend):
    run = backend.start({"w": [0.0001]}, precision=policy(master), lr=1.0, momentum=0.5)
    run.step({"w": [1]})
    run.net.collect_params().reset_ctx(mx.cpu(1))
    run.step({"w": [1]})
    with pytest.warns(UserWarning, match="starts afresh"):
        run.trainer = backend.wrap(run.net, run.trainer, precision="fp32")
    run.step({"w": [1]})
    assert (run.weights()["w"], run.stats.steps) == (pytest.approx(0.0001 - 4.25, abs=1e-6), 3)


@BOTH
def test_a_copy_of_the_net_is_apart_from_it(master):
    run = start({"w": [1]}, "adam", precision=policy(master))
    run.step({"w": [1]})
    before, other = run.masters(), copy.deepcopy(run.net)
    other.w.set_data(nd.array([5]))
    assert (run.masters(), other.w.data().asscalar()) == (before, 5)


@BOTH
def test_a_trainers_subclass_keeps_its_reduction(master):
    class Doubling(gluon.Trainer):
        def _allreduce_grads(self):
            self._params[0].grad()[:] *= 2

    net = Weights({"w": [0]})
    run = Run(net, mp.wrap(net, Doubling(net.collect_params(), "sgd", {"learning_rate": 1}), precision=policy(master)))
    run.step({"w": [1]}, {"w": [2]})
    assert run.masters()["w"] == -6


@pytest.mark.parametrize(
    ("trainer", "options", "message"),
    [
        ({"update_on_kvstore": True}, {}, "update_on_kvstore=False"),
        ({"kvstore": "dist_async"}, {}, "update_on_kvstore=False"),
        ({"compression_params": {"type": "2bit"}}, {}, "hides overflows"),
        ({}, {"precision": "bf16"}, "expected 'fp16' or 'fp32', found 'bf16'"),
        ({}, {"clip_norm": -1}, "clip_norm"),
        ({}, {"fused": "yes"}, "fused"),
    ],
)
def test_a_refused_wrap_changes_nothing(trainer, options, message):
    net = Weights({"w": [1.0001]}, TWO)
    plain = gluon.Trainer(net.collect_params(), "sgd", **trainer)
    with pytest.raises(mpcore.ConfigError, match=message):
        mp.wrap(net, plain, **{"precision": "fp16"} | options)
    assert (net.w.data(TWO[0]).asscalar(), net.w._trainer) == (np.float32(1.0001), plain)


def test_arguments_of_the_wrong_kind_are_refused():
    run, other = start({"w": [1]}), Weights({"w": [1]})
    for call, message in [
        (lambda: mp.wrap(run.trainer, run.net, precision="fp16"), "expected a gluon.Block"),
        (lambda: mp.wrap(other, mx.optimizer.SGD(), precision="fp16"), "expected a gluon.Trainer"),
        (lambda: mp.wrap(other, run.trainer, precision="fp16"), "none of this net's"),
        (lambda: run.trainer.scale(1.0), "expected an NDArray"),
        (lambda: run.trainer.step(0), "batch_size: expected a positive number"),
        (lambda: mp.from_rule(mpcore.rules.adam), "Call it"),
    ]:
        with pytest.raises(mpcore.ConfigError, match=message):
            call()


def test_amp_init_works_beside_it_and_init_trainer_is_refused():
    result = python("-W", "error::UserWarning", "-m", "tests.on_mxnet.under_amp")
    assert result.returncode == 0, result.stderr


def test_the_example_resumes_bit_for_bit_in_a_new_process():
    result = python("examples/mxnet_digits.py", "--steps", "60")
    assert "bit for bit" in result.stdout, result.stderr
    assert float(result.stdout.split()[2].rstrip("%")) > 85


@pytest.mark.parametrize("precision", [*map(policy, MASTERS), "fp32"], ids=[*MASTERS, "fp32"])
def test_a_look_at_the_gradients_within_a_window_counts_nothing_twice(precision):
    run = start({"w": [0]}, precision=precision, contexts=TWO, lr=1.0)
    for expected in (2, 4):
        for context in TWO:
            run.backward({"w": [1]}, context)
        assert run.trainer.gradients()["w"].asscalar() == expected
    run.trainer.step(1)
    assert (run.weights(0)["w"], run.weights(1)["w"]) == (-4, -4)


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_of(ROOT / "docs" / "mxnet.md"), {"__name__": "page"})


def test_a_slot_that_does_not_fit_never_reaches_a_kernel():
    run = start({"w": [1, 1]}, "adam", precision=fixed(8))
    run.step({"w": [1, 1]})
    before = run.masters(), run.stats, run.trainer.optimizer.num_update
    run.trainer._updaters[0].states[0] = (nd.zeros(2), nd.zeros(1))
    with pytest.raises(mpcore.ConfigError, match=r"Slot 'v' of 'w': expected .*\(2,\).* found .*\(1,\)"):
        run.step({"w": [1, 1]})
    np.testing.assert_equal((run.masters(), run.stats, run.trainer.optimizer.num_update), before)


@BOTH
def test_a_context_without_a_batch_adds_nothing_and_keeps_up(master, backend):
    run = backend.start({"w": [0]}, precision=policy(master), contexts=TWO, lr=1.0)
    run.net.w.grad_req = "write"
    for contexts in (TWO, TWO[:1]):
        for context in contexts:
            run.backward({"w": [1]}, context)
        run.trainer.step(1, ignore_stale_grad=True)
    assert (run.weights(0)["w"], run.weights(1)["w"], run.trainer.optimizer.num_update) == (-3, -3, 2)


@BOTH
def test_an_optimizer_with_state_of_its_own_steps_once_for_all_contexts(master):
    one, two = (Driver("generic").start({"w": [0]}, "nadam", precision=policy(master), contexts=c) for c in (None, TWO))
    for _ in range(3):
        one.step({"w": [3]})
        two.backward({"w": [1]}, TWO[1])
        two.step({"w": [2]})
    assert (two.masters(), two.weights(1)) == (one.masters(), one.weights())


def test_every_context_has_the_state_when_the_path_changes():
    run = Driver("generic").start({"w": [0]}, precision=fixed(8), contexts=TWO, lr=1.0, momentum=0.5)
    for _ in range(2):
        run.backward({"w": [1]}, TWO[1])
        run.step({"w": [1]})
        run.trainer = mp.wrap(run.net, run.trainer, precision=fixed(8), fused=True)
    assert (run.weights(0)["w"], run.weights(1)["w"]) == (-5, -5)


def test_a_trainers_own_update_is_not_dropped_in_silence():
    class Averaging(gluon.Trainer):
        def _update(self, ignore_stale_grad=False): ...

    net = Weights({"w": [0]})
    with pytest.raises(mpcore.ConfigError, match="Averaging has its own `_update`"):
        mp.wrap(net, Averaging(net.collect_params(), "sgd"), precision="fp16")

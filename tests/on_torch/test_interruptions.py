"""A step or a load happens whole under signals and threads, and reading changes nothing."""

import signal
import threading

import pytest
import torch
from torch import nn, optim

import mpcore
import mpcore.torch as mp
from mpcore.torch.apex import amp
from tests.contract import fixed
from tests.signals import at_line, handled_by, lines_of

X = torch.linspace(-1, 1, 6).view(3, 2)


class Run:
    def __init__(self, master="param", fused=None, steps=1):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.inner = optim.AdamW(self.model.parameters(), 0.1)
        self.opt = self.wrapped(master, fused)
        for _ in range(steps):
            self.backward()
            self.opt.step()
        self.backward()

    def wrapped(self, master, fused):
        return mp.wrap(self.model, self.inner, precision=fixed(8, master=master), fused=fused)

    def backward(self):
        self.opt.zero_grad()
        self.opt.scale(self.model(X).pow(3).sum()).backward()

    def values(self):
        saved = self.opt.state_dict()
        slots = [x.tolist() for entry in saved["state"].values() for x in entry.values()]
        return (
            slots,
            [x.tolist() for x in self.model.state_dict().values()],
            saved["param_groups"][0]["mpcore"]["progress"],
        )


class ApexRun(Run):
    def wrapped(self, master, fused):
        return amp.initialize(self.model, self.inner, opt_level="O2", loss_scale=8.0, verbosity=0)[1]

    def backward(self):
        self.opt.zero_grad()
        with amp.scale_loss(self.model(X).pow(3).sum(), self.opt) as loss:
            loss.backward()


RUNS = {
    "default": Run,
    "generic copy": lambda **options: Run("copy", fused=False, **options),
    "fused copy": lambda **options: Run("copy", fused=True, **options),
    "apex": ApexRun,
}


@pytest.fixture(params=RUNS)
def start(request):
    yield RUNS[request.param]
    if request.param == "apex":
        amp._amp_state.handle._deactivate()
        amp._amp_state.__init__()


def sweep(start, call, action, tries=16):
    """Yields, for lines all over `call`, a fresh run on which `action` came at that line, and what that returned."""
    call(start())
    for line in lines_of(lambda run=start(): call(run), tries):  # noqa: B008
        run, seen = start(), []
        at_line(line, lambda run=run, seen=seen: seen.append(action(run)), lambda run=run: call(run))
        yield run, seen


def calls_on(start, path):
    later = start(steps=3)
    saved = later.opt.state_dict()
    calls = [lambda run: run.opt.step(), lambda run: run.opt.load_state_dict(saved)]
    if not isinstance(later, ApexRun):
        mp.save(path, later.model, later.opt)
        calls.append(lambda run: mp.load(path, run.model, run.opt))
    return calls


def test_a_handler_finds_the_run_before_or_after_and_runs_once(start, path):
    for call in calls_on(start, path):
        before = (run := start()).values()
        call(run)
        after, found, current = run.values(), [], []

        def send(run, current=current):
            current.append(run)
            signal.raise_signal(signal.SIGTERM)

        with handled_by(signal.SIGTERM, lambda *_, found=found, current=current: found.append(current[-1].values())):
            assert all(run.values() == after for run, _ in sweep(start, call, send))
        assert len(found) == len(current) > 12
        assert all(each in (before, after) for each in found)


def test_ctrl_c_leaves_the_run_before_or_after_and_is_not_lost(start, path):
    for call in calls_on(start, path):
        before = (run := start()).values()
        call(run)
        after = run.values()
        for line in lines_of(lambda run=start(), call=call: call(run), 10):  # noqa: B008
            run = start()
            with handled_by(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
                at_line(line, lambda: signal.raise_signal(signal.SIGINT), lambda run=run, call=call: call(run))
            assert run.values() in (before, after)


def test_a_second_ctrl_c_gets_through_and_the_torn_run_is_refused_until_it_is_loaded(path):
    class Hangs(optim.SGD):
        def step(self):
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)
            raise AssertionError("both were held")

    opt = mp.wrap(model := nn.Linear(2, 2), Hangs(model.parameters()), precision="bf16")
    mp.save(path, model, opt)
    with handled_by(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        opt.step()
    for call in (opt.step, opt.state_dict, lambda: mp.save(path, model, opt)):
        with pytest.raises(mpcore.CheckpointError, match="half way"):
            call()
    mp.load(path, model, opt)
    assert opt.state_dict()["param_groups"]


@pytest.mark.parametrize("master", ["param", "copy", "split"])
@pytest.mark.parametrize("hook", ["register_step_pre_hook", "register_step_post_hook"])
def test_a_hook_of_the_inner_optimizer_reads_and_saves_a_whole_run(master, hook, tmp_path):
    def start():
        torch.manual_seed(0)
        inner = optim.AdamW((model := nn.Linear(2, 2)).parameters(), 0.1)
        opt = mp.wrap(model, inner, precision=mpcore.Policy("bf16", master=master), fused=False)
        opt.scale(model(X).square().sum()).backward()
        opt.step()
        return model, inner, opt

    def read(*_):
        seen.append((opt.stats.steps, [x.tolist() for x in opt.masters().values()]))
        mp.save(tmp_path / str(len(seen)), model, opt)

    seen, (model, inner, opt) = [], start()
    read()
    opt.step()
    read()
    model, inner, opt = start()
    with getattr(inner, hook)(read):
        opt.step()
    read()
    files = [(tmp_path / name).read_bytes() for name in "1234"]
    for each in (seen, files):
        assert (each[2], each[3]) == (each["post" in hook], each[1])


def test_another_thread_saves_the_run_before_or_after_a_step(tmp_path):
    def saved(run):
        mp.save(path := tmp_path / "run", run.model, run.opt)
        return path.read_bytes()

    def read_elsewhere(run):
        found = []
        (thread := threading.Thread(target=lambda: found.append(saved(run)))).start()
        thread.join(0.02)
        return thread, found

    before = saved(run := RUNS["generic copy"]())
    run.opt.step()
    after = saved(run)
    for run, ((thread, found),) in sweep(RUNS["generic copy"], lambda run: run.opt.step(), read_elsewhere):
        thread.join()
        assert found in ([before], [after])
        assert saved(run) == after


def test_reading_rounds_no_parameter_that_has_just_joined(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    opt = mp.wrap(model, inner := optim.AdamW(model[0].parameters()), precision=fixed(8, master="copy"))
    inner.add_param_group({"params": model[1].parameters()})
    mp.save(path, model, opt)
    assert (len(opt.masters()), len(opt.state_dict()["param_groups"]), opt.stats.steps) == (4, 2, 0)
    assert model[1].weight.dtype is torch.float32


@pytest.mark.parametrize("master", ["param", "copy"])
@pytest.mark.parametrize("move", ["share", "transpose"])
def test_no_kernel_writes_where_a_tensor_was(master, move):
    def trained(fused):
        run = Run(master, fused, steps=2)
        if move == "transpose":
            run.model[0].weight.data = run.model[0].weight.data.t()
        for entry in run.opt.state_dict()["state"].values() if move == "share" else ():
            entry.get("mpcore_master", entry["exp_avg"]).share_memory_()
        run.backward()
        run.model[0].weight.grad = run.model[0].weight.grad.contiguous()
        run.opt.step()
        return run.opt.masters()["0.weight"]

    torch.testing.assert_close(trained(True), trained(False))


def test_a_handler_gets_its_frame_and_may_wait_for_a_thread_that_reads():
    def handler(_, frame):
        (thread := threading.Thread(target=run.opt.state_dict, daemon=True)).start()
        thread.join(5)
        seen.append((frame.f_lineno > 0, thread.is_alive()))

    run, seen = Run(), []
    run.inner.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    with handled_by(signal.SIGTERM, handler):
        run.opt.step()
    assert seen == [(True, False)]


def test_inside_a_search_the_model_may_be_saved_and_another_thread_may_read(path):
    opt = mp.wrap(model := nn.Linear(2, 1), optim.LBFGS(model.parameters(), max_iter=3), precision="bf16")
    blocked = []

    def closure():
        (thread := threading.Thread(target=lambda: opt.stats, daemon=True)).start()  # As a hook does on a GPU.
        thread.join(5)
        blocked.append(thread.is_alive())
        mp.save(path, model)
        opt.zero_grad()
        (loss := (model(X) - 3).square().sum()).backward()
        return loss

    opt.step(closure)
    assert (len(blocked) > 1, any(blocked)) == (True, False)


def test_the_hook_of_a_second_optimizer_finds_the_first_unchanged():
    model, seen = nn.Linear(2, 2), []
    first, second = optim.ASGD([model.weight]), optim.ASGD([model.bias])
    opt = mp.wrap(model, [first, second], precision=fixed(8, master="copy"))
    second.register_step_pre_hook(lambda *_: seen.append(opt.state_dict()["state"]))
    opt.scale(model(X).sum()).backward()
    opt.step()
    assert (seen, len(opt.state)) == ([{}], 2)


@pytest.mark.parametrize("start", ["apex"], indirect=True)
def test_a_step_may_come_at_any_line_of_another_threads_state_dict(start):
    def step_elsewhere(run):
        (thread := threading.Thread(target=run.opt.step)).start()
        thread.join(0.02)
        return thread

    (run := start()).opt.step()
    after = run.values()
    for run, (thread,) in sweep(start, lambda run: run.opt.state_dict(), step_elsewhere):
        thread.join()
        assert run.values() == after


def test_a_refused_load_is_undone_where_loaders_work_in_place(path):
    class Counted(nn.Linear):
        def get_extra_state(self):
            return self.count

        def set_extra_state(self, count):
            self.count.copy_(count)

    def refuse(*_):
        raise ValueError("no")

    (model := Counted(2, 2)).count = torch.zeros(())
    opt = mp.wrap(model, inner := optim.AdamW(model.parameters()), precision="bf16")
    mp.save(path, model, opt)
    model.count += 1
    inner.register_load_state_dict_post_hook(refuse)
    with pytest.raises(ValueError, match="no"):
        mp.load(path, model, opt)
    assert (model.count, opt.state_dict()["state"]) == (1, {})

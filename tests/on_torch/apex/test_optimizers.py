"""apex's optimizers beside torch's, and beside their definitions in float64."""

import copy
import math
import sys

import pytest
import torch
from torch import optim

import mpcore
import mpcore.torch as mp
from mpcore.torch.apex import _amp_c, amp
from mpcore.torch.apex.fp16_utils import FP16_Optimizer
from mpcore.torch.apex.optimizers import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedMixedPrecisionLamb,
    FusedNovoGrad,
    FusedSGD,
)
from mpcore.torch.apex.parallel import LARC
from tests.on_torch.apex.common import Weights, assert_equal, backward, masters, through_a_file

START = {"a": [0.5, -1.25, 2.0], "b": [0.0, 0.0], "c": [3.0]}


def gradients(size):
    """Values that fp16 holds exactly."""
    generator = torch.Generator().manual_seed(0)
    draw = lambda n: torch.randint(-64, 64, (n,), generator=generator) * size / 64  # noqa: E731
    return [{name: draw(len(values)) for name, values in START.items()} for _ in range(5)]


def groups(model):
    return [{"params": [model.a, model.b]}, {"params": [model.c], "weight_decay": 0}]


def run(make, size, how, device="cpu"):
    model = Weights(**START).to(device)
    optimizer = make(groups(model))
    if how == "eager":  # A step hook rules the kernels out.
        optimizer.register_step_post_hook(lambda *_: None)
    amp.initialize(model, optimizer, enabled=how != "alone", opt_level="O2", loss_scale=1 / size)
    for step in gradients(size):
        optimizer.zero_grad()
        backward(model.loss(**step), optimizer)
        optimizer.step()
    if stepper := getattr(optimizer, "_stepper", None) if how == "alone" else optimizer._amp_stash.stepper:
        is_fused = how != "eager" and optimizer.defaults.get("norm_type") != 0
        assert (stepper.engine._routes[0]._why_generic is None) == is_fused
    return torch.cat(masters(optimizer)).cpu()


def by_definition(size, *, lamb=False, lr, eps, weight_decay, betas=(0.9, 0.999), bias_correction=True,
                  adam_w_mode=True, grad_averaging=True, max_grad_norm=math.inf, use_nvlamb=False):  # fmt: skip
    w = {name: torch.tensor(values, dtype=torch.float64) for name, values in START.items()}
    m, v, (b1, b2) = dict.fromkeys(w, 0), dict.fromkeys(w, 0), betas
    for t, step in enumerate(gradients(size), 1):
        shrink = max(1, torch.cat(list(step.values())).double().norm() / max_grad_norm)
        for name in w:
            wd = 0 if name == "c" else weight_decay
            g = step[name].double() / shrink + (0 if adam_w_mode else wd * w[name])
            m[name], v[name] = b1 * m[name] + (1 - b1 if grad_averaging else 1) * g, b2 * v[name] + (1 - b2) * g * g
            c1, c2 = (1 - b1**t, 1 - b2**t) if bias_correction else (1, 1)
            u = m[name] / c1 / ((v[name] / c2).sqrt() + eps) + (wd * w[name] if adam_w_mode else 0)
            trusts = lamb and (wd or use_nvlamb) and w[name].any() and u.any()
            w[name] = w[name] - lr * (w[name].norm() / u.norm() if trusts else 1) * u
    return torch.cat(list(w.values())).float()


@pytest.mark.parametrize("size", [4, 2**-20])
@pytest.mark.parametrize("how", ["amp", "eager"])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (FusedAdam, {}),
        (FusedAdam, {"adam_w_mode": False, "bias_correction": False}),
        (FusedLAMB, {"max_grad_norm": 1.0}),
        (FusedLAMB, {"max_grad_norm": 1e-6, "use_nvlamb": True, "grad_averaging": False, "adam_w_mode": False}),
        (FusedMixedPrecisionLamb, {"max_grad_norm": 1.0, "use_nvlamb": True}),
    ],
)
def test_adam_and_lamb_follow_their_definitions(device, cls, options, how, size):
    options = options | {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.1}
    found = run(lambda groups: cls(groups, **options), size, how, device)
    torch.testing.assert_close(found, by_definition(size, lamb=cls is not FusedAdam, **options), rtol=0, atol=1e-6)


@pytest.mark.parametrize("how", ["amp", "alone"])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (FusedAdam, optim.AdamW, {}),
        (FusedAdagrad, optim.Adagrad, {}),
        (FusedSGD, optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    ],
)
def test_they_equal_torchs_where_the_arithmetic_is_the_same(device, ours, theirs, options, how):
    options = options | {"lr": 0.01, "weight_decay": 0.1}
    expected = run(lambda groups: theirs(groups, **options), 1, "alone")
    torch.testing.assert_close(run(lambda groups: ours(groups, **options), 1, how, device), expected, rtol=0, atol=1e-6)


def novograd_by_definition(size, *, lr, weight_decay, betas=(0.9, 0.999), eps=1e-8, bias_correction=True,
                           reg_inside_moment=False, grad_averaging=True, norm_type=2, init_zero=False):  # fmt: skip
    """The second moment is of each tensor's squared L2 norm, or of its largest element."""
    w = {name: torch.tensor(values, dtype=torch.float64) for name, values in START.items()}
    m, v, (b1, b2) = dict.fromkeys(w, 0), {}, betas
    for t, step in enumerate(gradients(size), 1):
        c1, c2 = (1 - b1**t, 1 - b2**t) if bias_correction else (1, 1)
        for name, g in ((name, g.double()) for name, g in step.items()):
            now = g.square().sum() if norm_type else g.abs().max()
            v[name] = b2 * v.get(name, 0 if init_zero else now) + (1 - b2) * now
            divisor = (v[name].sqrt() if norm_type else v[name]) / math.sqrt(c2) + eps
            decay = (0 if name == "c" else weight_decay) * w[name]
            m[name] = b1 * m[name] + (1 - b1 * grad_averaging) * (g / divisor + decay if reg_inside_moment else g)
            w[name] = w[name] - lr * (m[name] / c1 if reg_inside_moment else m[name] / c1 / divisor + decay)
    return torch.cat(list(w.values())).float()


@pytest.mark.parametrize("how", ["amp", "alone", "eager"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reg_inside_moment": True, "grad_averaging": False, "bias_correction": False, "betas": (0.9, 0.5)},
        {"init_zero": True},
        {"norm_type": 0, "betas": (0.9, 0.5)},
    ],
)
def test_novograd_follows_its_definition(device, options, how):
    options = options | {"lr": 0.01, "weight_decay": 0.1}
    found = run(lambda groups: FusedNovoGrad(groups, **options), 4, how, device)
    torch.testing.assert_close(found, novograd_by_definition(4, **options), rtol=0, atol=1e-6)


def test_adagrad_may_decouple_its_decay():
    model = Weights(w=[2.0])
    optimizer = FusedAdagrad(model.parameters(), lr=0.5, eps=0, weight_decay=0.25, adagrad_w_mode=True)
    for gradient in (3.0, 4.0):
        optimizer.zero_grad()
        model.loss(w=gradient).backward()
        optimizer.step()
    first = 2 - 0.5 * (1 + 0.5)
    assert model.w.item() == pytest.approx(first - 0.5 * (4 / 5 + first / 4))
    with pytest.raises(mpcore.CheckpointError, match="have 'betas'"):
        optimizer.load_state_dict(optim.Adam(model.parameters()).state_dict())


@pytest.mark.parametrize("level", [None, "O2"])
@pytest.mark.parametrize("cls", [FusedAdagrad, FusedMixedPrecisionLamb, FusedNovoGrad])
def test_they_resume_exactly(cls, level):
    def go(steps, saved=None):
        model = Weights(**START)
        optimizer = cls(groups(model), lr=0.01)
        amp.initialize(model, optimizer, enabled=bool(level), opt_level=level or "O0", loss_scale=4)
        for owner, state in zip((model, optimizer), saved or (), strict=False):
            owner.load_state_dict(state)
        for step in steps:
            optimizer.zero_grad()
            backward(model.loss(**step), optimizer)
            optimizer.step()
        return masters(optimizer), through_a_file([model.state_dict(), optimizer.state_dict()])

    steps = gradients(1)
    assert_equal(go(steps[2:], go(steps[:2])[1])[0], go(steps)[0])


@pytest.mark.parametrize("rows", [([], [1.0, 7.0]), ([1.0, 7.0], []), ([7.0], [1.0])])
@pytest.mark.parametrize("level", [None, "O2", "O3"])
def test_novograd_takes_the_norms_that_apex_kept_in_its_groups(level, rows):
    """The first row is of the parameters that were fp16 in apex's run, whatever they are in this one."""
    model = Weights(a=[1.0], unused=[1.0], b=[1.0])
    optimizer = FusedNovoGrad(model.parameters(), lr=1, betas=(0, 0.5), eps=0, bias_correction=False)
    amp.initialize(model, optimizer, enabled=bool(level), opt_level=level or "O0", loss_scale=4)
    dtypes = {0: torch.float if rows[1] else torch.half, 2: torch.half if rows[0] else torch.float}
    state = {k: {"exp_avg": torch.zeros(1, dtype=dtype)} for k, dtype in dtypes.items()}
    group = optimizer.defaults | {"params": [0, 1, 2], "step": 5, "exp_avg_sq": list(map(torch.tensor, rows))}
    with pytest.raises(mpcore.CheckpointError, match="exp_avg_sq"):
        optimizer.load_state_dict({"state": {0: state[0]}, "param_groups": [group]})
    with pytest.raises(mpcore.CheckpointError, match="have 'norm_type'"):
        FusedAdam(model.parameters()).load_state_dict({"state": state, "param_groups": [group]})
    optimizer.load_state_dict({"state": state, "param_groups": [group]})
    backward(model.loss(a=7.0, b=1.0), optimizer)
    optimizer.step()
    assert [model.a.item(), model.b.item()] == pytest.approx([1 - 7 / 5, 1 - 1 / 5], abs=1e-3)


@pytest.mark.parametrize("stepped_alone", [False, True])
@pytest.mark.parametrize("master", ["copy", "split", "stochastic", "O2"])
def test_inside_another_engine_they_leave_its_masters_whole(master, stepped_alone):
    class Mine(FusedSGD):
        """amp calls the step of a subclass, as `wrap` does that of any."""

    def result(cls):
        model = Weights(w=torch.linspace(1, 2, 100))
        optimizer = cls(model.parameters(), lr=2**-14)
        if stepped_alone:
            model.loss(w=1.0).backward()
            optimizer.step()
        amp.initialize(model, optimizer, enabled=master == "O2", opt_level="O2", loss_scale=4)
        if master != "O2":
            optimizer = mp.wrap(model, optimizer, precision=mpcore.Policy("bf16", master=master), fused=False)
        for _ in range(3):
            optimizer.zero_grad()
            backward(model.loss(w=1.0), optimizer)
            optimizer.step()
        return model.w.detach(), masters(optimizer) if master == "O2" else dict(optimizer.masters())

    assert_equal(result(Mine), result(optim.SGD))


@pytest.mark.parametrize(
    "take_step", [torch.GradScaler.step, lambda by, x: x.step(grad_scaler=by), lambda by, x: x.step(None, by)]
)
def test_mixed_precision_lamb_steps_fp16_weights_under_a_grad_scaler(take_step):
    model, scaler = Weights(**START).half(), torch.GradScaler("cpu", init_scale=8)
    options = {"lr": 0.01, "eps": 1e-6, "weight_decay": 0.1, "max_grad_norm": 1.0}
    optimizer = FusedMixedPrecisionLamb(groups(model), reduced_precision_dtype=torch.float16, **options)
    for step in [{"a": math.inf}, *gradients(1)]:
        optimizer.zero_grad()
        scaler.scale(model.loss(**step)).backward()
        take_step(scaler, optimizer)
        scaler.update()
    assert_equal(torch.cat(masters(optimizer)), by_definition(1, lamb=True, **options).half())
    assert [(group["step"].tolist(), group["lr"].shape) for group in optimizer.param_groups] == [([5], ())] * 2


@pytest.mark.parametrize("flags", [(1, 1, 1, False), (0, 0, 0, True)])
def test_multi_tensor_lamb_follows_its_definition(device, flags):
    corrects, averages, mode, nvlamb = flags
    w = {name: torch.tensor(values, device=device) for name, values in START.items()}
    m, v = ({name: torch.zeros_like(x) for name, x in w.items()} for _ in range(2))
    flag = torch.zeros(1, dtype=torch.int32, device=device)

    def update(step, t, names, decay):
        norm = torch.cat(list(step.values())).norm().reshape(1).to(device)
        lists = [[step[k].to(device, copy=True) for k in names], *([x[k] for k in names] for x in (w, m, v))]
        _amp_c.multi_tensor_lamb(
            0, flag, lists, 0.01, 0.9, 0.999, 1e-6, t, corrects, decay, averages, mode, norm, 1, nvlamb
        )

    for t, step in enumerate(gradients(4), 1):
        update(step, t, "ab", 0.1)
        update(step, t, "c", 0)
    options = {"bias_correction": corrects, "grad_averaging": averages, "adam_w_mode": mode, "use_nvlamb": nvlamb}
    expected = by_definition(4, lamb=True, lr=0.01, eps=1e-6, weight_decay=0.1, max_grad_norm=1, **options)
    torch.testing.assert_close((torch.cat(list(w.values())).cpu(), flag.item()), (expected, 0), rtol=0, atol=1e-6)
    update({"c": torch.tensor([math.nan])}, 6, "c", 0)
    assert flag.item() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
@pytest.mark.parametrize("cls", [FusedLAMB, FusedNovoGrad])
def test_the_gpu_kernels_accumulate_skip_and_step(device, cls, monkeypatch):
    def result(device):
        model = Weights(**START).to(device)
        _, optimizer = amp.initialize(model, cls(groups(model)), opt_level="O2", max_loss_scale=8)
        for window in ([{"c": math.inf}], gradients(1)[:2], gradients(1)[2:3]):
            for step in window:
                backward(model.loss(**step), optimizer)
            optimizer.step()
        return optimizer._amp_stash.stepper.engine._routes[0].fused.buckets, torch.cat(masters(optimizer)).cpu()

    _, expected = result("cpu")
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    batches, found = result(device)
    assert [batch.on_device for batch in batches] == [True]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_sgd_may_decay_after_its_momentum():
    model = Weights(w=[1.0])
    optimizer = FusedSGD(model.parameters(), 1, momentum=0.5, weight_decay=0.25, nesterov=True, wd_after_momentum=True)
    model.loss(w=2.0).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert (model.w.item(), optimizer.state[model.w]["momentum_buffer"].item(), model.w.grad.item()) == (-2.25, 2, 0)


def test_the_count_is_the_groups_and_waits_on_a_skip():
    model = Weights(a=[1.0], b=[1.0])
    optimizer = FusedAdam(model.parameters(), lr=1, eps=0)
    for step in ({"a": 1.0}, {"a": math.inf}, {"b": 1.0}):
        optimizer.zero_grad()
        model.loss(**step).backward()
        optimizer.step()
    assert optimizer.param_groups[0]["step"] == 2
    assert model.b.item() == pytest.approx(1 - 0.1 / 0.19 / math.sqrt(0.001 / (1 - 0.999**2)), abs=1e-5)


def test_apexs_state_dict_has_the_count_in_the_group_alone():
    models = [Weights(w=[1.0])]
    first = FusedAdam(models[0].parameters(), adam_w_mode=False)
    models[0].loss(w=0.5).backward()
    first.step()
    saved = copy.deepcopy(first.state_dict())
    del saved["state"][0]["step"]
    second = copy.deepcopy(first)
    second.load_state_dict(saved)
    for optimizer in (first, second):
        optimizer.param_groups[0]["params"][0].grad = torch.ones(1)
        optimizer.step()
    assert_equal(masters(second), masters(first))
    with pytest.raises(mpcore.CheckpointError, match="betas"):
        first.load_state_dict(optim.SGD(models[0].parameters()).state_dict())


@pytest.mark.parametrize("wrapper", ["amp", "native", "none"])
def test_a_subclass_and_its_hooks_run_once_a_step(wrapper):
    calls = []

    class Mine(FusedAdam):
        def step(self):
            calls.append("step")
            super().step()

    model = Weights(w=[1.0])
    optimizer = Mine(model.parameters(), lr=0.25)
    amp.initialize(model, optimizer, enabled=wrapper == "amp", opt_level="O2", loss_scale=4)
    optimizer = mp.wrap(model, optimizer, precision="bf16") if wrapper == "native" else optimizer
    for _ in range(2):
        optimizer.zero_grad()
        backward(model.loss(w=1.0), optimizer)
        optimizer.step()
    assert (calls, model.w.item()) == (["step"] * 2, pytest.approx(0.5))


def test_what_apex_refused_is_refused():
    model = torch.nn.Embedding(2, 2, sparse=True)
    with pytest.raises(RuntimeError, match="AMSGrad"):
        FusedLAMB(model.parameters(), amsgrad=True)
    with pytest.raises(ValueError, match="learning rate"):
        FusedSGD(model.parameters())
    model(torch.tensor(0)).sum().backward()
    with pytest.raises(RuntimeError, match="sparse"):
        FusedAdam(model.parameters()).step()


def test_larc_goes_through_amp():
    model = Weights(w=[3.0, 4.0])
    larc = LARC(optim.SGD(model.parameters(), lr=1, weight_decay=0), trust_coefficient=0.1)
    assert amp.initialize(model, larc, opt_level="O2", loss_scale=8)[1] is larc
    backward(model.loss(w=[0.0, 10.0]), larc)
    larc.step()
    assert masters(larc)[0].tolist() == pytest.approx([3, 3.5])


def test_fp16_optimizer_takes_each_way_of_running_backward():
    model = Weights(w=[1.0]).half()
    optimizer = FP16_Optimizer(optim.SGD(model.parameters(), lr=1), static_loss_scale=128)
    optimizer.backward(model.loss(w=2**-20), update_master_grads=False)
    optimizer.backward(model.loss(w=2**-20), update_master_grads=False)
    optimizer.update_master_grads()
    optimizer.step()
    model.zero_grad()
    (model.loss(w=2**-20) * optimizer.loss_scale).backward()
    optimizer.update_master_grads()
    optimizer.step()
    assert optimizer.fp32_from_fp16_groups[0][0].item() == 1 - 3 * 2**-20

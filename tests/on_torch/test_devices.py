"""Accelerators that are not at hand: one like Apple's or Intel's as a mock, and AMD's as far as its compiler."""

import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import mpcore.torch as mp
from mpcore import LossScale, Policy, rules
from mpcore.torch._base import device as _device
from mpcore.torch._base.norms import power_sums
from mpcore.torch._optimizer import engine_of
from mpcore.torch.apex import _amp_c, amp, fp16_utils, optimizers
from tests.on_torch import mock_device
from tests.on_torch.mock_device import NAME, seen
from tests.on_torch.ranks import assert_equal, batch, launch, masters, train

SCALE = LossScale(init_scale=64)


@rules.rule()
def with_every_float64_operation(w, g, *, lr=0.01, power=0.7):
    return w - lr * rules.sign(g) * abs(g) ** power * rules.norm(w) / rules.norm(g, 1)


def network(device, dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 96), nn.Tanh(), nn.Dropout(dropout), nn.Linear(96, 96), nn.Linear(96, 1)).to(
        device
    )


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def steps_equal_the_cpus_and_leave_the_gradients_there(path):
    by_rule = lambda parameters: mp.from_rule(with_every_float64_operation(), parameters)  # noqa: E731
    for dtype, master, make in [("fp16", "param", sgd), ("fp16", "copy", by_rule), ("bf16", "stochastic", sgd)]:
        results = []
        for device in ("cpu", NAME):
            model, policy = network(device), Policy(dtype, master=master, loss_scale=SCALE)
            opt = mp.wrap(model, make(model.parameters()), precision=policy, clip_norm=0.5, average=0.5, fused=False)
            train(model, opt, range(3))
            seen.copied_to_host = 0
            train(model, opt, [3], factor=math.inf)
            train(model, opt, [4])
            assert (seen.copied_to_host < 1000, opt.stats.skips) == (True, 1)  # One layer has 9216 weights.
            results.append((masters(opt), opt.stats.grad_norm))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    assert seen.products == {torch.float16, torch.bfloat16}


def no_finite_values_overflow_or_vanish_in_a_norm(path):
    generator = np.random.default_rng(0)
    for size in (0, 1e-37, 1e-25, 1, 1e25, 3e38):
        values = (generator.uniform(-1, 1, 100) * size).astype(np.float32)
        for order in (1, 2):
            expected = (abs(values.astype(np.float64)) ** order).sum()
            assert power_sums([torch.from_numpy(values).to(NAME)], order)[0] == pytest.approx(expected, 1e-6, 0)
    assert not np.isfinite(power_sums([torch.tensor([1, x]).to(NAME) for x in (math.inf, math.nan)])).any()


def a_trainer_clips(path):
    norms = []
    for device in ("cpu", NAME):
        model = network(device)
        opt = mp.wrap(model, sgd(model.parameters()), precision=Policy("fp16", master="copy", loss_scale=SCALE))
        opt.scale(model(batch(0).to(device)).mean()).backward()
        before = engine_of(opt).clip_in_step(0.5).item()
        engine_of(opt).clip_now()
        opt.step()
        norms.append([before, opt.stats.grad_norm])
    assert norms[1] == pytest.approx([norms[0][0], 0.5], 1e-3)
    assert opt.stats.path == f"generic: there are no kernels for {NAME}"


def dropout_resumes_exactly(path):
    opt = mp.wrap(model := network(NAME, 0.5), sgd(model.parameters()), precision="bf16")
    train(model, opt, range(2))
    mp.save(path, model, opt)
    train(model, opt, range(2, 4))
    resumed = mp.wrap(model := network(NAME, 0.5), sgd(model.parameters()), precision="bf16")
    mp.load(path, model, resumed)
    train(model, resumed, range(2, 4))
    assert_equal(masters(resumed), masters(opt))


def cudas_generators_are_kept_beside_it(path):
    states, model = [torch.tensor([k], dtype=torch.uint8) for k in (5, 7)], network("cpu")
    opt = mp.wrap(model, sgd(model.parameters()), precision="bf16")
    cuda = {"is_initialized": lambda: True, "device_count": lambda: 2, "get_rng_state": states.__getitem__}
    with mock.patch.multiple(torch.cuda, **cuda, set_rng_state=(put := mock.Mock())):
        mp.save(path, model, opt)
        mp.load(path, model, opt)
    assert [(state.item(), device) for (state, device), _ in put.call_args_list] == [(5, 0), (7, 1)]


def a_model_is_audited_and_diagnosed(path):
    model, x = network(NAME), batch(0).to(NAME)
    with mock.patch("torch.accelerator.synchronize"):
        assert mp.audit(model, x, precision="fp16").safe
    opt = mp.wrap(model, sgd(model.parameters()), precision=Policy("fp16", loss_scale=SCALE))
    assert opt.diagnose(lambda: model(x).square().mean()).safe


def apex_runs(path):
    for level, cls in [("O1", optimizers.FusedNovoGrad), ("O2", optimizers.FusedMixedPrecisionLamb)]:
        results = []
        for device in ("cpu", NAME):
            model = network(device)
            _, optimizer = amp.initialize(model, cls(model.parameters()), opt_level=level, loss_scale=64)
            scaler = amp._amp_state.loss_scalers[0]
            assert (scaler._overflow_buf.device.type, scaler.has_fused_kernel) == (device, True)
            for step, factor in enumerate([1, math.inf, 1]):
                optimizer.zero_grad()
                with amp.scale_loss(model(batch(step).to(device)).float().mean() * factor, optimizer) as scaled:
                    scaled.backward()
                optimizer.step()
            results.append([master.detach().cpu() for master in amp.master_params(optimizer)])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    wrapper = fp16_utils.FP16_Optimizer(sgd(network(NAME).half().parameters()))
    flag, large = wrapper.loss_scaler._overflow_buf, torch.tensor([3e30, 4e30]).to(NAME)
    total, _ = _amp_c.multi_tensor_l2norm(0, flag, [[large]])
    assert (total.item(), flag.item(), flag.device.type) == (pytest.approx(5e30), 0, NAME)


def on_the_mock(path):
    mock_device.install()
    for check in (
        steps_equal_the_cpus_and_leave_the_gradients_there,
        no_finite_values_overflow_or_vanish_in_a_norm,
        a_trainer_clips,
        dropout_resumes_exactly,
        cudas_generators_are_kept_beside_it,
        a_model_is_audited_and_diagnosed,
        apex_runs,
    ):
        check(path)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="a process has one kind of accelerator")
def test_on_an_accelerator_without_float64(path):
    launch(1, on_the_mock, path, backend=None)


@pytest.mark.parametrize(("has_fp64", "dtype"), [(True, torch.float64), (False, torch.float32)])
def test_an_intel_gpu_is_asked_for_float64(has_fp64, dtype):
    with mock.patch("torch.xpu.get_device_properties", return_value=SimpleNamespace(has_fp64=has_fp64)):
        assert _device.widest_float.__wrapped__(torch.device("xpu", 0)) is dtype
    assert _device.widest_float(torch.device("mps")) is torch.float32


@pytest.mark.parametrize("hip", [None, "6.4"])
def test_only_nvidias_back_end_gets_a_limit_on_registers(hip):
    kernel, tensor = mock.MagicMock(), mock.Mock(get_device=lambda: 0, device=torch.device("cuda", 0))
    with mock.patch("torch.version.hip", hip), mock.patch("torch.cuda.current_device", return_value=0):
        _device.Launch(kernel, 1)(tensor)
    assert ("maxnreg" in kernel[()].call_args.kwargs) == (hip is None)

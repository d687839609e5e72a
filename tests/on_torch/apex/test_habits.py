"""What scripts do that apex's manual never showed, and that worked all the same."""

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import mpcore
import mpcore.torch as mp
from mpcore.torch.apex import amp
from mpcore.torch.apex.optimizers import FusedSGD
from tests.on_torch.apex.common import Weights, assert_equal, backward, batch, masters, network, scale


def start(level="O2", device="cpu"):
    model = Weights(w=[1.0]).to(device)
    return amp.initialize(model, optim.SGD(model.parameters(), lr=1), opt_level=level, max_loss_scale=8)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("steps_inside", [False, True])
def test_the_optimizer_may_be_cleared_and_stepped_inside_the_block(device, level, steps_inside):
    model, optimizer = start(level, device)
    for gradient in (1.0, torch.inf, 2.0):
        with amp.scale_loss(model.loss(w=gradient), optimizer) as scaled:
            optimizer.zero_grad()
            scaled.backward()
            optimizer.step() if steps_inside else None
        None if steps_inside else optimizer.step()
    assert (model.w.item(), scale()) == (-2, 4)


def test_blocks_of_one_optimizer_do_not_nest():
    model, optimizer = start()
    with amp.scale_loss(model.loss(w=1.0), optimizer) as scaled:
        with pytest.raises(mpcore.ConfigError, match="already open"):
            backward(model.loss(w=5.0), optimizer)
        scaled.backward()
    optimizer.step()
    assert model.w.item() == 0


def test_a_backward_pass_that_misses_the_masters_is_refused():
    model, optimizer = start()
    model.loss(w=1.0).backward()
    with pytest.raises(mpcore.Error, match=r"inside amp\.scale_loss"):
        optimizer.step()


def test_weights_that_are_perturbed_for_a_pass_keep_their_low_bits(device):
    model, optimizer = start(device=device)
    for _ in range(8):
        clean = model.w.detach().clone()
        model.w.detach().add_(0.5)
        backward(model.loss(w=2.0**-14), optimizer)
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1)
        model.w.detach().copy_(clean)
        optimizer.step()
    assert masters(optimizer)[0].item() == 1 - 8 * 2**-14


def test_decay_by_hand_on_the_masters_starts_from_edited_weights(device):
    model, optimizer = start(device=device)
    for value in (8, 16):
        model.w.data.fill_(value)
        backward(model.loss(w=1.0), optimizer)
        optimizer.param_groups[0]["params"][0].data.mul_(0.5)
        optimizer.step()
        assert model.w.item() == value / 2 - 1


def test_o1_casts_what_apex_did_and_autocast_does_not(device):
    amp.initialize(nn.Linear(1, 1).to(device), opt_level="O1")
    wide = torch.tensor([[300.0, -300, 0]] * 3, device=device)
    half = wide.half()
    assert half[0].var() == 90000
    assert torch.dot(half[0], wide[0]) == 180000
    in_fp32 = [
        half.cpu(),
        functional.gelu(half),
        functional.interpolate(half[None, None], scale_factor=2),
        functional.grid_sample(half[None, None], wide[None, None, :, :2], align_corners=False),
        functional.bilinear(half, wide, wide[None]),
        torch.cross(half, wide, dim=1),
    ]
    assert {x.dtype for x in in_fp32} == {torch.float32}
    assert torch.mv(wide, half[:, 2]).dtype is torch.float16
    amp.initialize(nn.Linear(1, 1), opt_level="O0")
    assert half.cpu().dtype is functional.gelu(half).dtype is torch.float16


def test_the_casts_for_a_gpu_can_be_set_up_and_taken_down_anywhere():
    def has_kernel():
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::var.correction", "AutocastCUDA")

    amp._amp_state.handle.activate(["cuda"])
    assert has_kernel()
    amp._amp_state.handle._deactivate()
    assert not has_kernel()


def test_statistics_that_an_overflow_ruined_go_back():
    model = network()
    _, optimizer = amp.initialize(model, optim.SGD(model.parameters()), opt_level="O2")
    backward(model(batch(0) * 1e6).sum(), optimizer)
    assert not model[1].running_var.isfinite().all()
    optimizer.step()
    assert (model[1].running_mean.abs().max(), model[1].running_var.max()) == (0, 1)


class Recompute(torch.autograd.Function):
    """Activation checkpointing from before autocast."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(ctx.x.requires_grad_()).backward(gradient)
        return None, ctx.x.grad


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_custom_backward_has_the_casts_of_the_forward_pass(device, level):
    def gradients(through):
        model = network().to(device)
        _, optimizer = amp.initialize(model, optim.SGD(model.parameters()), opt_level=level, loss_scale=8)
        backward(through(model[4], model[0](batch(0).to(device))).float().square().sum(), optimizer)
        return [master.grad for master in amp.master_params(optimizer)]

    expected = gradients(lambda f, x: f(x))
    assert_equal(gradients(Recompute.apply), expected)
    assert_equal(gradients(lambda f, x: checkpoint(f, x, use_reentrant=True)), expected)


def test_o1_leaves_the_derivatives_of_fp32_code_in_fp32(device):
    model = amp.initialize(nn.Linear(1, 1).to(device), opt_level="O1")
    with amp.disable_casts():
        output = model(torch.full((1, 1), 1e6, device=device)).sum()
    assert torch.autograd.grad(output, model.weight)[0].item() == 1e6


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_an_initialized_model_can_be_audited(level):
    model = amp.initialize(network(), opt_level=level, cast_model_outputs=torch.float16).eval()
    before = model(batch(0))
    assert 0 < mp.audit(model, batch(0), precision="fp16").drift < 0.01
    assert_equal(model(batch(0)), before)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LayerNorm(4),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    ],
)
def test_o2_scales_and_clears_all_but_a_batch_norms_gradients_alike(layer):
    def trained(zero_grad):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), layer())
        _, optimizer = amp.initialize(model, optim.SGD(model.parameters(), lr=0.1), opt_level="O2", max_loss_scale=8)
        for step, factor in enumerate((1, torch.inf, 1)):
            backward((model(batch(step)) - 1).square().mean() * factor, optimizer)
            for parameter, master in zip(model.parameters(), amp.master_params(optimizer), strict=True):
                assert step or torch.equal(parameter.grad.float(), 8 * master.grad)
            optimizer.step()
            optimizer.zero_grad() if zero_grad else None
        return masters(optimizer)

    assert_equal(trained(zero_grad=False), trained(zero_grad=True))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_that_nobody_cleared_reaches_no_weight_and_stops_nothing(level):
    model = network()
    _, optimizer = amp.initialize(model, optim.SGD(model.parameters()), opt_level=level, max_loss_scale=8)
    for factor in (torch.inf, 1):
        backward(model(batch(0)).square().mean() * factor, optimizer)
        optimizer.step()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert model[1].bias.any()


def test_a_fused_optimizer_steps_fp16_weights_under_a_grad_scaler():
    model, scaler = Weights(w=[1.0]).half(), torch.amp.GradScaler("cpu", init_scale=128)
    optimizer = FusedSGD(model.parameters(), lr=1)
    for gradient in (0.25, torch.inf, 0.5):
        optimizer.zero_grad()
        scaler.scale(model.loss(w=gradient)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (model.w.item(), scaler.get_scale()) == (0.25, 64)

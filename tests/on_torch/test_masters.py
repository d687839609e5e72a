"""The smaller masters among PyTorch's own ways to load, cast and optimise."""

import copy
import gc
import io
import itertools

import pytest
import torch
from torch import nn

import mpcore.torch as mp
from mpcore import Checkpoint, LossScale, Policy

SMALLER = pytest.mark.parametrize("master", ["split", "stochastic"])
TIES = (torch.arange(0x3F80, 0x3F90, dtype=torch.int32) << 16 | 0x8000).view(torch.float32)


def network(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 16))
    model[3].bias.data.copy_(TIES + seed)
    return model.to(memory_format=torch.channels_last)


def wrapped(model, master, optimizer=torch.optim.AdamW, **options):
    optimizer = optimizer(model.parameters(), lr=1e-3) if isinstance(optimizer, type) else optimizer
    return mp.wrap(model, optimizer, precision=Policy("bf16", master=master), **options)


def train(model, opt, seeds):
    for seed in seeds:
        model(torch.randn(4, 2, 3, 3, generator=torch.Generator().manual_seed(seed))).square().mean().backward()
        opt.step()
        opt.zero_grad()
    return dict(opt.masters())


def step_in_place(model, opt):
    """A step that changes nothing by itself, and so shows where the masters were."""
    for group in opt.param_groups:
        group["lr"] = 0.0
    return train(model, opt, [0])


def stored(model, opt):
    torch.save([model.state_dict(), opt.state_dict()], buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=False)


def live_bytes():
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter) and x.layout is torch.strided]
    return sum({x.untyped_storage()._cdata: x.untyped_storage().nbytes() for x in tensors}.values())


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("master", "expected"), [("copy", 16), ("split", 14), ("stochastic", 12)])
def test_adam_holds_the_promised_bytes_a_parameter_after_a_load_too(master, expected, fused):
    before, model = live_bytes(), nn.Linear(300, 300, bias=False)
    opt = wrapped(model, master, fused=fused)
    for _ in range(2):
        for target, state in zip((model, opt), stored(model, opt), strict=True):
            target.load_state_dict(state)
        del state
        model.weight.grad = (gradient := torch.ones_like(model.weight))
        opt.step()
        assert (live_bytes() - before) / gradient.numel() == pytest.approx(expected, abs=0.05)


@SMALLER
def test_the_generic_path_rounds_as_the_kernels_do_in_any_layout(master):
    def run(fused):
        model = network()
        return train(model, wrapped(model, master, torch.optim.SGD(model.parameters(), 2**-6), fused=fused), range(3))

    assert_same(run(fused=False), run(fused=True))


@pytest.mark.parametrize("order", list(itertools.permutations(["model", "optimizer", "wrap"])), ids="-".join)
@SMALLER
def test_state_dicts_resume_exactly_in_any_order(master, order):
    first, second = network(), network(1)
    opt, resumed = wrapped(first, master), torch.optim.AdamW(second.parameters())
    train(first, opt, range(2))
    model_state, optimizer_state = stored(first, opt)
    for action in order:
        if action == "wrap":
            resumed = wrapped(second, master, resumed)
        else:
            second.load_state_dict(model_state) if action == "model" else resumed.load_state_dict(optimizer_state)
    assert_same(train(second, resumed, [2, 3]), train(first, opt, [2, 3]))


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize(("saved", "live"), [("copy", "split"), ("split", "copy"), ("split", "param")])
def test_state_dicts_carry_every_bit_between_policies_even_at_ties(saved, live, model_first):
    first, second = network(), network(1)
    opt, resumed = wrapped(first, saved), wrapped(second, live)
    loads = list(zip((second, resumed), stored(first, opt), strict=True))
    for target, state in loads if model_first else loads[::-1]:
        target.load_state_dict(state)
    assert_same(step_in_place(second, resumed), dict(opt.masters()))
    assert_same(resumed.masters()["3.bias"], TIES)


@pytest.mark.parametrize("master", ["copy", "stochastic"])
def test_a_file_that_is_loaded_before_wrap_brings_its_scaler_and_its_random_bits(master, path):
    policy = Policy("fp16", master=master, loss_scale=LossScale(init_scale=4, growth_interval=2))

    def go_on(model, opt):
        for _ in range(3):
            opt.scale(model(torch.ones(4, 2, 3, 3).cumsum(0)).square().mean()).backward()
            opt.step()
            opt.zero_grad()
        return dict(opt.masters())

    first, second = network(), network(1)
    go_on(first, opt := mp.wrap(first, torch.optim.AdamW(first.parameters()), precision=policy))
    mp.save(path, first, opt)
    mp.load(path, second, plain := torch.optim.AdamW(second.parameters()))
    resumed = mp.wrap(second, plain, precision=policy)
    assert (resumed.stats, resumed.stats.scale) == (opt.stats, 8)
    assert_same(go_on(second, resumed), go_on(first, opt))


def test_an_fp16_runs_state_dicts_carry_every_bit_into_a_later_split():
    first, second = network(), network(1)
    opt = mp.wrap(first, torch.optim.AdamW(first.parameters()), precision="fp16")
    plain = torch.optim.AdamW(second.parameters())
    for target, state in zip((second, plain), stored(first, opt), strict=True):
        target.load_state_dict(state)
    with pytest.warns(UserWarning, match="afresh"):
        resumed = wrapped(second, "split", plain)
    assert_same(step_in_place(second, resumed), dict(opt.masters()))


@pytest.mark.parametrize("master", ["copy", "split"])
def test_a_model_that_is_in_fp32_for_a_while_shows_saves_and_keeps_its_masters(master, path):
    model = network()
    expected = train(model, opt := wrapped(model, master), [0])
    model[3].float()
    assert_same(dict(opt.masters()), expected)
    mp.save(path, model, opt)
    assert_same(torch.tensor(Checkpoint.read(path).weights["3.weight"]), expected["3.weight"])
    model[3].bfloat16()
    assert_same(step_in_place(model, opt), expected)


def test_a_split_model_takes_fp32_weights_whole_and_16_bit_ones_without_old_remainders():
    model, other = network(), network(1)
    opt = wrapped(model, "split")
    model.load_state_dict(other.state_dict())
    assert_same(step_in_place(model, opt), dict(other.named_parameters()))
    mp.cast(third := network(2), "bf16")
    model.load_state_dict(third.state_dict())
    assert_same(step_in_place(model, opt)["3.weight"], third[3].weight.float())


def test_split_masters_survive_weights_that_are_swapped_out_for_an_evaluation():
    model = network()
    opt = wrapped(model, "split")
    expected, own = dict(opt.masters()), copy.deepcopy(model.state_dict())
    model.load_state_dict(network(1).state_dict())
    model.load_state_dict(own)
    assert_same(step_in_place(model, opt), expected)


def test_wrapping_again_and_casting_keep_every_bit():
    model = network()
    opt = wrapped(model, "copy")
    expected = step_in_place(model, opt)
    for master in ("split", "param", "split", "copy", "split"):
        opt = wrapped(model, master, opt)
        assert_same(step_in_place(model, opt), expected)
    model.float()
    assert_same(step_in_place(model, opt), expected)


@SMALLER
def test_a_copy_of_a_run_goes_on_as_the_run_does(master):
    model = network()
    train(model, opt := wrapped(model, master), range(2))
    assert_same(train(*copy.deepcopy((model, opt)), [2]), train(model, opt, [2]))


@SMALLER
def test_an_optimizer_that_searches_with_a_closure_descends(master):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1), torch.randn(32, 4)
    opt = wrapped(model, master, torch.optim.LBFGS(model.parameters()))

    def closure():
        opt.zero_grad()
        (loss := (model(x) - x.sum(1, keepdim=True)).square().mean()).backward()
        return loss

    assert opt.step(closure) > 100 * closure()

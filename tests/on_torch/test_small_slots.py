"""`Policy(slots=...)` in PyTorch: the bytes that it holds, every way to resume, and what it refuses."""

import copy
import itertools
from pathlib import Path

import pytest
import torch
from torch import nn

import mpcore
import mpcore.torch as mp
from mpcore import Policy, rules
from mpcore.checkpoint.conversion import convert
from tests.on_torch.test_averages import assert_same, state_dicts

SMALL = pytest.mark.parametrize("slots", ["bf16", "8bit"])


def network(seed=0):
    """One weight whose memory is in another order, and one whose last block is short."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(24, 20, 3), nn.Flatten(), nn.Linear(20, 211))
    return model.to(memory_format=torch.channels_last)


def start(slots, seed=0, master="stochastic", optimizer=torch.optim.AdamW):
    model = network(seed)
    return model, mp.wrap(model, optimizer(model.parameters()), precision=Policy("bf16", master=master, slots=slots))


def train(model, opt, steps):
    for step in steps:
        x = torch.randn(4, 24, 3, 3, generator=torch.Generator().manual_seed(step))
        model(x).square().mean().backward()
        opt.step()
        opt.zero_grad()
    return model, opt


def moments(opt):
    state = opt.state_dict()["state"]
    return {(place, key): state[place][key].float() for place in state for key in ("exp_avg", "exp_avg_sq")}


@pytest.mark.parametrize(("master", "slots", "size"), [("stochastic", "8bit", 6.07), ("split", "bf16", 10)])
def test_adam_holds_the_promised_bytes_and_so_does_its_file(master, slots, size, tmp_path):
    def held(layer, opt):
        layer(torch.ones(256)).sum().backward()
        state = [x for x in opt.state[layer.weight].values() if x.ndim]
        total = sum(x.nbytes for x in (layer.weight, layer.weight.grad, *state))
        return total / layer.weight.numel() + 2 * (master == "split")

    def fresh():
        layer = nn.Linear(256, 256, bias=False)
        policy = Policy("bf16", master=master, slots=slots)
        return layer, mp.wrap(layer, torch.optim.AdamW(layer.parameters()), precision=policy)

    layer, opt = fresh()
    layer(torch.ones(256)).sum().backward()
    opt.step()
    mp.save(path := tmp_path / "run", layer, opt)
    mp.load(path, *(from_file := fresh()))
    (from_dict := fresh())[1].load_state_dict(opt.state_dict())
    assert [held(*run) for run in ((layer, opt), from_file, from_dict)] == pytest.approx([size] * 3, abs=0.01)
    assert path.stat().st_size / 256**2 == pytest.approx(4 + (2.06 if slots == "8bit" else 4), abs=0.15)


@SMALL
@pytest.mark.parametrize("how", ["file", "converted file", "file before wrap", "copy", "wrap again"])
def test_it_resumes_exactly(slots, how, tmp_path):
    run, policy = train(*start(slots), range(2)), Policy("bf16", master="stochastic", slots=slots)
    mp.save(path := tmp_path / "run", *run)
    if how == "converted file":
        convert(path, converted := tmp_path / "converted")
        assert converted.read_bytes() == path.read_bytes()
    if how.endswith("file"):
        mp.load(path, *(resumed := start(slots, seed=1)))
    elif how == "file before wrap":
        mp.load(path, model := network(1), plain := torch.optim.AdamW(model.parameters()))
        resumed = model, mp.wrap(model, plain, precision=policy)
    else:
        resumed = copy.deepcopy(run)
    if how == "wrap again":
        resumed = resumed[0], mp.wrap(resumed[0], mp.wrap(*resumed, precision="bf16"), precision=policy)
    assert_same(train(*resumed, [2, 3])[1].masters(), train(*run, [2, 3])[1].masters())
    assert_same(moments(resumed[1]), moments(run[1]))


@pytest.mark.parametrize("order", list(itertools.permutations(["model", "optimizer", "wrap"])), ids="-".join)
@pytest.mark.parametrize("came_as", [torch.float32, torch.bfloat16])
def test_state_dicts_resume_exactly_in_any_order(came_as, order):
    policy, source = Policy("bf16", master="stochastic", slots="8bit"), network().to(came_as)
    run = train(source, mp.wrap(source, torch.optim.AdamW(source.parameters()), precision=policy), range(2))
    model_state, optimizer_state = state_dicts(*run)
    opt = torch.optim.AdamW((model := network(1).to(came_as)).parameters())
    for action in order:
        if action == "wrap":
            opt = mp.wrap(model, opt, precision=policy)
        else:
            model.load_state_dict(model_state) if action == "model" else opt.load_state_dict(optimizer_state)
    assert_same(moments(train(model, opt, [2, 3])[1]), moments(train(*run, [2, 3])[1]))


@pytest.mark.parametrize(("saved", "live"), itertools.permutations(["fp32", "bf16", "8bit"], 2))
def test_a_file_loads_under_any_slots(saved, live, tmp_path):
    _, source = run = train(*start(saved), range(2))
    mp.save(path := tmp_path / "run", *run)
    mp.load(path, *(resumed := start(live, seed=1)))
    rounding = {"fp32": 0, "bf16": 2**-8 * (saved == "fp32"), "8bit": 2**-4}[live]
    for key, found in moments(resumed[1]).items():
        expected = moments(source)[key]
        torch.testing.assert_close(found, expected, rtol=rounding, atol=rounding * 2**-10 * expected.abs().max())
    shown = mpcore.Checkpoint.read(path).slots["0.weight"]["m"]
    assert torch.equal(torch.tensor(shown), moments(source)[0, "exp_avg"])
    train(*resumed, [2])


def test_the_golden_file_opens_with_its_moments_and_its_average():
    saved = mpcore.Checkpoint.read(Path(__file__).parents[1] / "data" / "golden-v1-small.safetensors")
    gradient = torch.linspace(-1, 3, 65 * 65).view(65, 65)  # Of its one step from zero, with Adam's defaults.
    found = [
        torch.tensor(x) for x in (*saved.slots["weight"].values(), saved.weights["weight"], saved.averages["weight"])
    ]
    # One gradient is all but zero, and so lies below its block's range.
    torch.testing.assert_close(found[0], 0.1 * gradient, rtol=0.125, atol=1e-8)
    torch.testing.assert_close(found[1], 0.001 * gradient**2, rtol=0.125, atol=1e-12)
    torch.testing.assert_close(found[3], found[2] / 2)
    assert saved.policy == Policy("fp32", slots="8bit")


def test_a_plain_optimizer_goes_on_from_its_state_dict():
    model, opt = train(*start("8bit", master="param"), range(2))
    plain = torch.optim.AdamW((twin := mp.cast(copy.deepcopy(model), "fp32")).parameters())
    plain.load_state_dict(state_dicts(opt)[0])
    assert_same(moments(plain), moments(opt))
    train(twin, plain, [2])


def test_the_slots_follow_a_change_of_the_memory_format():
    model, opt = train(*start("8bit", master="param", optimizer=lambda p: torch.optim.Adam(p, lr=0)), [0])
    before = moments(opt)[0, "exp_avg"]
    model.to(memory_format=torch.contiguous_format)
    model[0].weight.grad = torch.zeros_like(model[0].weight)
    opt.step()
    torch.testing.assert_close(moments(opt)[0, "exp_avg"], 0.9 * before, rtol=0.2, atol=1e-4 * before.abs().max())


def test_the_threads_change_no_bit():
    def run(threads):
        torch.manual_seed(0)
        layer = nn.Linear(1000, 300)
        opt = mp.wrap(layer, torch.optim.AdamW(layer.parameters()), precision=Policy("fp32", slots="8bit"))
        torch.set_num_threads(threads)
        for _ in range(2):
            layer.weight.grad = torch.randn_like(layer.weight)
            opt.step()
        return opt.masters()

    before = torch.get_num_threads()
    try:
        assert_same(run(1), run(3))
    finally:
        torch.set_num_threads(before)


class Subclass(torch.optim.AdamW):
    pass


@pytest.mark.parametrize(
    ("optimizer", "fused", "why"),
    [
        (Subclass, None, "Subclass has no fused rule"),
        (torch.optim.Adafactor, None, "Adafactor has no fused rule"),
        (torch.optim.AdamW, False, "fused=False"),
        (lambda p: torch.optim.RMSprop(p, centered=True), None, "'rmsprop' divides by a difference of 'v', 'm'"),
    ],
)
@SMALL
def test_an_optimizer_that_cannot_have_them_is_refused_at_wrap(optimizer, fused, why, slots):
    model = network()
    with pytest.raises(mpcore.ConfigError, match=f"slots='{slots}'.*{why}"):
        mp.wrap(model, optimizer(model.parameters()), precision=Policy("bf16", master="copy", slots=slots), fused=fused)
    assert model[0].weight.dtype is torch.float32


def test_what_would_need_the_generic_path_later_is_refused_and_changes_nothing():
    model, opt = train(*start("8bit", optimizer=lambda p: mp.from_rule(rules.rmsprop(), p)), [0])
    with pytest.raises(mpcore.ConfigError, match="divides by a difference"):
        opt.add_param_group({"params": [nn.Parameter(torch.ones(1))], "centered": True})
    before = dict(opt.masters())
    model[2].weight.grad = torch.ones_like(model[2].weight).to_sparse()
    with pytest.raises(mpcore.ConfigError, match=r"slots='8bit'.*sparse"):
        opt.step()
    assert_same(opt.masters(), before)

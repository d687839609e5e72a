"""`average=`, against an EMA of the masters that is kept by hand in float64."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn

import mpcore
import mpcore.torch as mp
from mpcore import Policy
from mpcore.checkpoint.conversion import convert

DECAY = 0.75
EVERY_MASTER = pytest.mark.parametrize("kind", ["param", "copy", "split", "stochastic"])


class Experts(nn.Module):
    """Only one of the two has a gradient in a step."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(2, 3, 2), nn.LayerNorm(12)
        self.experts, self.frozen = nn.ModuleList([nn.Linear(12, 4), nn.Linear(12, 4)]), nn.Linear(4, 4)
        self.frozen.requires_grad_(False)

    def forward(self, x, expert):
        return self.frozen(self.experts[expert](self.norm(self.stem(x).flatten(1))))


def network(seed=0, device="cpu"):
    torch.manual_seed(seed)
    return Experts().to(device, memory_format=torch.channels_last)


def start(kind="param", seed=0, average=DECAY):
    model = network(seed)
    plain = torch.optim.AdamW(model.parameters(), lr=0.01)
    return model, mp.wrap(model, plain, precision=Policy("bf16", master=kind), average=average)


def train(model, opt, steps, factor=1.0):
    for step in steps:
        x = torch.randn(4, 2, 3, 3, generator=torch.Generator().manual_seed(step)).to(model.stem.bias.device)
        opt.zero_grad()
        opt.scale(model(x, step % 2).square().mean() * factor).backward()
        opt.step()
    return model, opt


def assert_same(a, b):
    torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=0)


def state_dicts(*owners):
    torch.save([each.state_dict() for each in owners], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@EVERY_MASTER
def test_it_follows_the_masters_after_each_applied_step_with_or_without_a_gradient(backend, kind):
    if backend.master != "param":
        pytest.skip("This test names the master.")
    model = network(device=backend.device)
    opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    opt = backend.wrap(model, opt, precision=Policy("bf16", master=kind), average=DECAY)
    expected = {name: master.double() for name, master in opt.masters().items()}
    for step in range(4):
        train(model, opt, [step])
        expected = {name: DECAY * x + (1 - DECAY) * opt.masters()[name] for name, x in expected.items()}
        before = dict(opt.averages())
        train(model, opt, [step], factor=torch.inf)
        assert_same(opt.averages(), before)
    assert opt.stats.path.startswith(backend.path)
    torch.testing.assert_close(dict(opt.averages()), {k: x.float() for k, x in expected.items()}, rtol=1e-6, atol=1e-7)


@EVERY_MASTER
def test_it_changes_no_bit_of_the_run(kind):
    assert_same(train(*start(kind), range(3))[1].masters(), train(*start(kind, average=None), range(3))[1].masters())


def test_it_follows_an_optimizer_that_calls_a_closure():
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    opt = mp.wrap(model, torch.optim.LBFGS(model.parameters()), precision=Policy("bf16", master="copy"), average=0.5)
    before = opt.masters()["weight"]
    opt.step(lambda: (opt.zero_grad(), (loss := model(x).square().mean()).backward(), loss)[-1])
    after = opt.masters()["weight"]
    assert not torch.equal(before, after)
    torch.testing.assert_close(opt.averages()["weight"], (before + after) / 2)


def test_it_starts_at_weights_that_were_loaded_after_wrap():
    model, opt = start("copy")
    model.load_state_dict(network(1).state_dict())
    assert_same(train(model, opt, [0])[1].averages(), train(*start("copy", seed=1), [0])[1].averages())


def test_a_parameter_that_thaws_or_joins_starts_its_own():
    model, opt = train(*start(), [0])
    model.frozen.requires_grad_()
    opt.add_param_group({"params": [extra := nn.Parameter(torch.ones(2))]})
    before, extra.grad = dict(opt.masters()), torch.ones(2)
    model(torch.ones(1, 2, 3, 3), 0).sum().backward()
    opt.step()
    for name in ("frozen.weight", list(before)[-1]):
        assert not torch.equal(before[name], opt.masters()[name])
        torch.testing.assert_close(opt.averages()[name], before[name].lerp(opt.masters()[name], 1 - DECAY))


@EVERY_MASTER
@pytest.mark.parametrize("how", ["file", "file before wrap", "copy", "pickle", "wrap again"])
def test_it_resumes_exactly(kind, how, tmp_path):
    run = train(*start(kind), range(2))
    mp.save(path := tmp_path / "run.safetensors", *run)
    if how == "file":
        mp.load(path, *(resumed := start(kind, seed=1)))
    elif how == "file before wrap":
        mp.load(path, model := network(1), plain := torch.optim.AdamW(model.parameters()))
        resumed = model, mp.wrap(model, plain, precision=Policy("bf16", master=kind), average=DECAY)
    else:
        resumed = pickle.loads(pickle.dumps(run)) if how == "pickle" else copy.deepcopy(run)
    if how == "wrap again":
        resumed = resumed[0], mp.wrap(*resumed, precision=Policy("bf16", master=kind))
    assert_same(train(*resumed, [2, 3])[1].averages(), train(*run, [2, 3])[1].averages())


@pytest.mark.parametrize("order", list(itertools.permutations(["model", "optimizer", "wrap"])), ids="-".join)
@pytest.mark.parametrize("kind", ["param", "split"])
def test_state_dicts_carry_it_in_any_order(kind, order):
    run = train(*start(kind), range(2))
    (model_state, optimizer_state), opt = state_dicts(*run), torch.optim.AdamW((model := network(1)).parameters())
    for action in order:
        if action == "wrap":
            opt = mp.wrap(model, opt, precision=Policy("bf16", master=kind), average=DECAY)
        else:
            model.load_state_dict(model_state) if action == "model" else opt.load_state_dict(optimizer_state)
    assert_same(train(model, opt, [2, 3])[1].averages(), train(*run, [2, 3])[1].averages())


@pytest.mark.parametrize("through_file", [True, False])
def test_a_run_that_kept_none_starts_them_from_its_masters_and_one_that_keeps_none_ignores_them(through_file, tmp_path):
    def carry(source, target):
        if through_file:
            mp.save(tmp_path / "run.safetensors", *source)
            mp.load(tmp_path / "run.safetensors", *target)
        else:
            for owner, state in zip(target, state_dicts(*source), strict=True):
                owner.load_state_dict(state)
        assert_same(target[1].masters(), source[1].masters())

    without, averaging = train(*start("copy", average=None), [0]), train(*start("copy", seed=1), [0, 1])
    carry(averaging, start("copy", average=None))
    with pytest.warns(UserWarning, match="no averages of 'stem.weight'.*start from the masters"):
        carry(without, averaging)
    assert_same(averaging[1].averages(), without[1].masters())


def test_a_file_shows_them_and_a_conversion_renames_them_or_says_that_it_drops_them(tmp_path):
    _, opt = run = train(*start(), range(2))
    mp.save(path := tmp_path / "run.safetensors", *run)
    convert(path, renamed := tmp_path / "renamed.safetensors", rename={"stem": "root"})
    assert torch.equal(torch.tensor(mpcore.Checkpoint.read(renamed).averages["root.bias"]), opt.averages()["stem.bias"])
    notes = convert(path, tmp_path / "run.pt", to="torch").notes
    assert any(note.kind == "approximate" and "averages" in note.text for note in notes)


@pytest.mark.parametrize("decay", [-0.1, 1, 1.5, float("nan"), True, "0.9"])
def test_a_bad_decay_is_refused_before_the_model_changes(decay):
    model = network()
    with pytest.raises(mpcore.ConfigError, match="average: expected a decay"):
        mp.wrap(model, torch.optim.SGD(model.parameters()), precision=Policy("bf16", master="copy"), average=decay)
    assert model.stem.weight.dtype is torch.float32


def test_a_run_that_keeps_none_says_how_to():
    _, opt = start(average=None)
    for ask in (opt.averages, opt.as_fp32(average=True).__enter__):
        with pytest.raises(mpcore.ConfigError, match=r"average=0\.999"):
            ask()


@pytest.mark.parametrize("fused", [True, False])
def test_a_bias_that_masks_stays_infinite_and_a_resized_parameter_starts_again(fused):
    model = nn.Linear(2, 2)
    model.bias.data[0], model.other = -torch.inf, nn.Parameter(torch.ones(2))
    opt = mp.wrap(model, torch.optim.SGD(model.parameters()), precision="bf16", average=0.5, fused=fused)
    for size in (2, 3):
        model.other.data, model.bias.grad = torch.ones(size), torch.ones(2)
        opt.step()
    assert opt.averages()["bias"][0] == -torch.inf
    assert opt.averages()["other"].tolist() == [1, 1, 1]

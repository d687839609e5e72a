"""Ordinary programs under default settings lose no statistics, no settings and no bits."""

import copy
import json
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.optimizer import register_optimizer_step_post_hook

import mpcore
import mpcore.torch as mp
from mpcore import Policy
from mpcore.checkpoint.conversion import convert
from mpcore.checkpoint.foreign.request import Hints
from tests.contract import fixed
from tests.on_torch.ranks import Net, adamw, assert_equal, batch, everything, masters, train

COPY = Policy("bf16", master="copy")


class Centred(nn.Module):
    """Statistics of a user's own, in a buffer that is replaced, beside one that is meant to be infinite."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(1, 4))
        self.register_buffer("mask", torch.full((2, 2), -math.inf))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0, keepdim=True)
        return x


@pytest.mark.parametrize(("precision", "factor"), [(fixed(8), 1e6), ("bf16", math.nan), ("fp32", math.inf)])
@pytest.mark.parametrize("steps", [0, 2])
def test_statistics_go_back_after_a_forward_pass_that_overflows(steps, precision, factor):
    model = nn.Sequential(nn.Linear(4, 4), Centred(), nn.BatchNorm1d(4))
    opt = adamw(model, precision)
    train(model, opt, range(steps))
    if precision != "fp32":  # As a load would.
        model[2].running_var.fill_(7)
    before = {name: x.clone() for name, x in model.named_buffers() if x.is_floating_point()}
    opt.scale(model(batch(0) * factor).square().mean()).backward()
    opt.step()
    assert_equal({name: model.get_buffer(name) for name in before}, before)


def test_statistics_stand_where_only_the_gradients_overflow():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    train(model, opt := adamw(model, "fp16"), range(1), factor=1e9)
    assert opt.stats.skipped
    assert model[1].running_mean.all()


class Descent(optim.SGD):
    """Has no fused rule."""


@pytest.mark.parametrize("kind", [optim.SGD, Descent])
def test_the_optimizer_that_went_in_takes_no_step_and_no_save_and_hooks_run_once(kind, path):
    model, calls = Net(), []
    opt = mp.wrap(model, inner := kind(model.parameters()), precision=fixed(8))
    with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        train(model, opt, range(3))
    before = masters(opt)
    opt.scale(model(batch(0)).mean()).backward()
    for action in (inner.step, lambda: mp.save(path, model, inner)):
        with pytest.raises(mpcore.ConfigError, match="the optimizer that `wrap` returned"):
            action()
    assert_equal((masters(opt), len(calls)), (before, 3))


def test_the_path_names_each_optimizers():
    model = nn.Linear(2, 2)
    opt = mp.wrap(model, [optim.Adam([model.bias]), Descent([model.weight])], precision="bf16")
    assert opt.stats.path == "generic: Descent has no fused rule; numba"


def test_clipping_comes_from_a_deepspeed_config_and_outlasts_a_second_wrap(tmp_path):
    def length_of_a_step(opt):
        before = masters(opt)
        train(model, opt, range(1))
        return math.hypot(*((x - before[name]).norm() for name, x in masters(opt).items()))

    (tmp_path / "ds.json").write_text(json.dumps({"bf16": {"enabled": True}, "gradient_clipping": 0.01}))
    model = Net()
    opt = mp.wrap(model, inner := optim.SGD(model.parameters(), lr=1.0), precision=Policy.load(tmp_path / "ds.json"))
    lengths = [length_of_a_step(opt)]
    for given, options in [(opt, {}), (inner, {}), (opt, {"clip_norm": 0.02}), (opt, {"clip_norm": math.inf})]:
        lengths.append(length_of_a_step(mp.wrap(model, given, precision="bf16", **options)))
    assert lengths[:4] == pytest.approx([0.01, 0.01, 0.01, 0.02], rel=1e-3)
    assert lengths[4] > 1


def test_groups_that_are_merged_keep_what_they_agree_on_and_no_difference_is_dropped(path):
    model = nn.Linear(2, 2)
    saved = optim.SGD([{"params": [model.weight]}, {"params": [model.bias]}], lr=0.25)
    mp.save(path, model, saved)
    mp.load(path, model, merged := optim.SGD(model.parameters(), lr=1.0, weight_decay=0.5))
    assert (merged.param_groups[0]["lr"], merged.param_groups[0]["weight_decay"]) == (0.25, 0)
    saved.param_groups[0]["weight_decay"] = 0.1
    mp.save(path, model, saved)
    with pytest.raises(mpcore.CheckpointError, match=r"differ in 'weight_decay'.*strict=False"):
        mp.load(path, model, merged := optim.SGD(model.parameters(), lr=1.0, weight_decay=0.5))
    mp.load(path, model, merged, strict=False)
    assert (merged.param_groups[0]["lr"], merged.param_groups[0]["weight_decay"]) == (0.25, 0.5)


def trained(precision="bf16", dtype=torch.float32, kind=optim.AdamW):
    model = Net().to(dtype)
    opt = mp.wrap(model, kind(model.parameters(), lr=1e-5), precision=precision)
    train(model, opt, range(2))
    return model, opt


@pytest.mark.parametrize("precision", ["bf16", COPY])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_may_load_a_run_before_wrap(dtype, precision, path):
    mp.save(path, *(run := trained()))
    model = Net(1).to(dtype)
    mp.load(path, model, plain := optim.AdamW(model.parameters()))
    assert_equal(everything(mp.wrap(model, plain, precision=precision)), everything(run[1]))

    mp.load(path, model := Net(1).to(dtype))
    with pytest.raises(mpcore.ConfigError, match="Wrap first and then load"):
        adamw(model, precision)
    mp.load(path, model.float())
    assert_equal(masters(adamw(model, precision)), masters(run[1]))


def test_a_model_that_came_in_16_bits_may_load_its_own_state_dicts_before_wrap():
    run = trained(dtype=torch.bfloat16)
    model = Net(1).bfloat16()
    for each, source in zip((model, plain := optim.AdamW(model.parameters())), run, strict=True):
        each.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_equal(everything(mp.wrap(model, plain, precision="bf16")), everything(run[1]))
    assert_equal(model.state_dict(), run[0].state_dict())


class App:
    def __init__(self, model, opt):
        self.run = model, opt

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(*self.run), strict=True))

    def load_state_dict(self, state):
        set_state_dict(*self.run, model_state_dict=state["model"], optim_state_dict=state["optim"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("held", [lambda model, opt: {"model": model, "opt": opt}, lambda *run: {"app": App(*run)}])
@pytest.mark.parametrize(("precision", "kind"), [("bf16", optim.NAdam), ("bf16", optim.ASGD), (COPY, optim.AdamW)])
def test_a_distributed_checkpoint_brings_a_fresh_optimizer_all_that_was_saved(precision, kind, held, tmp_path):
    dcp.save(held(*(run := trained(precision, kind=kind))), checkpoint_id=tmp_path)
    model = Net(1)
    dcp.load(held(model, opt := mp.wrap(model, kind(model.parameters()), precision="bf16")), checkpoint_id=tmp_path)
    assert_equal(everything(opt), everything(run[1]))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("precision", "kind", "lacks"), [("bf16", optim.ASGD, "state"), (COPY, optim.SGD, "masters")])
def test_a_state_dict_that_a_distributed_checkpoint_filled_in_part_is_refused(precision, kind, lacks, tmp_path):
    saved = trained(precision, kind=kind)
    dcp.save({"model": saved[0], "opt": saved[1]}, checkpoint_id=tmp_path)
    model = Net(1)
    opt = mp.wrap(model, kind(model.parameters()), precision="bf16")
    dcp.load(state := {"model": model, "opt": opt.state_dict()}, checkpoint_id=tmp_path)
    with pytest.raises(mpcore.CheckpointError, match=f"lacks .*{lacks}.*the optimizer itself"):
        opt.load_state_dict(state["opt"])


class Packed(torch.Tensor):
    """As torchao's optimizer state: it can be detached and copied to a device, and no more."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=torch.float32)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default), function
        return cls(args[0].inner.clone())

    __tensor_flatten__, __tensor_unflatten__ = lambda self: (["inner"], None), lambda parts, *_: Packed(parts["inner"])


def test_state_in_a_tensor_subclass_goes_through_a_state_dict(path):
    (model, opt), (_, other) = trained(kind=Descent), trained(kind=Descent)
    opt.state[model[0].bias]["packed"] = Packed(torch.arange(5))
    other.load_state_dict(opt.state_dict())
    assert other.state[other.param_groups[0]["params"][1]]["packed"].inner.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(mpcore.CheckpointError, match=r"Packed.*state_dict"):
        mp.save(path, model, opt)


def test_an_integer_parameter_is_no_master_and_counts_in_an_old_files_order(path, tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[0].codes = nn.Parameter(torch.arange(4), requires_grad=False)
        return model, optim.Adam(model.parameters())

    (model, plain), (other, fresh) = build(), build()
    model(batch(0)).square().sum().backward()
    plain.step()
    torch.save({"model": model.state_dict(), "optimizer": plain.state_dict()}, tmp_path / "old.pt")
    convert(tmp_path / "old.pt", path, hints=Hints(usual_order=True))
    mp.load(path, other, fresh)
    assert_equal(fresh.state[other[1].bias], plain.state[model[1].bias])
    assert "0.codes" not in mp.wrap(other, fresh, precision="bf16").masters()


def test_a_plain_pickle_is_called_one(path):
    path.write_bytes(pickle.dumps(Net().state_dict()))
    with pytest.raises(mpcore.CheckpointError, match=r"pickle.*torch\.save"):
        mp.load(path, Net())


@pytest.mark.parametrize("from_file", [False, True])
def test_statistics_go_back_no_further_than_a_load(from_file, path):
    source, model = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
    source[1].running_mean.fill_(5)
    mp.save(path, source)
    opt = adamw(model, fixed(8))
    model(batch(0))  # A check of the shapes.
    mp.load(path, model) if from_file else model.load_state_dict(source.state_dict())
    opt.scale(model(batch(0) * 1e6).square().mean()).backward()
    opt.step()
    assert model[1].running_mean.tolist() == [5] * 4


def test_fp32_parameters_hold_the_saved_masters_as_soon_as_the_model_has_loaded():
    train(source := Net(), rounded := adamw(source, COPY), range(2))
    (opt := adamw(model := Net(), "bf16")).load_state_dict(rounded.state_dict())
    model.load_state_dict(source.state_dict())
    assert_equal({name: model.get_parameter(name).detach() for name in opt.masters()}, dict(rounded.masters()))

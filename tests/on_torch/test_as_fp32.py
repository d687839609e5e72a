"""`as_fp32`: inside it the model is the fp32 model of its masters, and afterwards the run is as it was."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import mpcore
import mpcore.torch as mp
from mpcore import Policy
from tests.on_torch.test_averages import EVERY_MASTER, assert_same, network, start, state_dicts, train

X = torch.randn(4, 2, 3, 3, generator=torch.Generator().manual_seed(9))
EITHER = pytest.mark.parametrize("average", [False, True])


def plain(values):
    (model := network(5)).load_state_dict(values)
    return model


@EVERY_MASTER
@EITHER
def test_code_for_an_fp32_model_works_and_the_run_goes_on_unchanged(kind, average):
    model, opt = train(*start(kind), range(2))
    expected, parameters = plain(opt.averages() if average else opt.masters()), list(model.parameters())
    with opt.as_fp32(average=average), opt.as_fp32(average=average):
        assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
        assert_same(model.state_dict(), expected.state_dict())
        assert torch.equal(model(X, 0), expected(X, 0))
        torch.testing.assert_close(torch.export.export(model, (X, 0)).module()(X, 0), expected(X, 0))
        assert b"mpcore" not in pickle.dumps(model)
        opt.zero_grad()
        for each in (model, expected):
            opt.scale(each(X, 1).sum()).backward()
        assert torch.equal(model.stem.weight.grad, expected.stem.weight.grad)
    unbroken = train(*start(kind), range(4))[1]
    assert_same(train(model, opt, [2, 3])[1].masters(), unbroken.masters())
    assert_same(opt.averages(), unbroken.averages())


@pytest.mark.parametrize("kind", ["param", "copy"])
@EITHER
def test_it_copies_nothing(kind, average):
    model, opt = train(*start(kind), [0])
    with opt.as_fp32(average=average):
        first = model.stem.weight.detach()
    with opt.as_fp32(average=average):
        assert model.stem.weight.data_ptr() == first.data_ptr()


@pytest.mark.parametrize("kind", ["param", "copy", "split"])
@pytest.mark.parametrize("by_data", [False, True])
@EITHER
def test_an_edit_too_small_for_16_bits_counts(kind, average, by_data):
    model, opt = train(*start(kind), [0])
    edited, untouched = (opt.averages, opt.masters) if average else (opt.masters, opt.averages)
    expected, others = edited()["stem.weight"] * (1 + 1e-5), dict(untouched())
    with opt.as_fp32(average=average), torch.no_grad():
        if by_data:
            model.stem.weight.data = model.stem.weight * (1 + 1e-5)
        else:
            model.stem.weight.mul_(1 + 1e-5)
    assert torch.equal(edited()["stem.weight"], expected)
    assert_same(untouched(), others)


@pytest.mark.parametrize("kind", ["copy", "split"])
def test_a_load_of_the_model_and_a_freeze_count(kind):
    model, opt = train(*start(kind), [0])
    with opt.as_fp32():
        model.load_state_dict(network(3).state_dict())
        model.stem.requires_grad_(False)
    assert_same(opt.masters(), network(3).state_dict())
    assert not model.stem.weight.requires_grad


def test_a_stock_average_follows_as_ours_does():
    model, opt = start("split")
    with opt.as_fp32():
        stock = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.75))
        stock.update_parameters(model)
    for step in range(3):
        with train(model, opt, [step])[1].as_fp32():
            stock.update_parameters(model)
    torch.testing.assert_close(dict(stock.module.state_dict()), dict(opt.averages()), rtol=1e-6, atol=1e-7)


@EVERY_MASTER
@EITHER
def test_a_save_inside_is_of_the_true_run(kind, average, tmp_path):
    model, opt = run = train(*start(kind), range(2))
    mp.save(tmp_path / "outside", *run)
    with opt.as_fp32(average=average):
        mp.save(tmp_path / "inside", *run)
        mp.save(tmp_path / "model", model)
        (state,) = state_dicts(opt)
    assert (tmp_path / "inside").read_bytes() == (tmp_path / "outside").read_bytes()
    torch.testing.assert_close(state["state"], state_dicts(opt)[0]["state"], rtol=0, atol=0)
    mp.load(tmp_path / "model", alone := network(1))
    assert_same(alone.state_dict(), opt.averages() if average else opt.masters())


@pytest.mark.parametrize("kind", ["param", "copy"])
def test_what_would_train_is_refused_and_the_exception_restores_the_model(kind, tmp_path):
    def micro_batches(between):
        model = network()
        policy = Policy("fp16", master=kind, loss_scale=64)
        opt = mp.wrap(model, torch.optim.AdamW(model.parameters()), precision=policy, average=0.5)
        opt.scale(model(X, 0).sum()).backward()
        loss = model(X, 1).sum()
        between(model, opt)
        opt.scale(loss).backward()
        opt.step()
        return opt.masters()

    def attempts(model, opt):
        mp.save(path := tmp_path / "run", model, opt)
        for attempt in (
            opt.step,
            lambda: opt.step(pytest.fail),
            opt.gradients,
            lambda: opt.load_state_dict(opt.state_dict()),
            lambda: mp.load(path, model, opt),
            lambda: opt.add_param_group({"params": [nn.Parameter(torch.ones(1))]}),
            lambda: mp.wrap(model, opt, precision="bf16"),
            lambda: mp.cast(model, "bf16"),
            lambda: copy.deepcopy(opt),
            opt.as_fp32(average=True).__enter__,
        ):
            with pytest.raises(mpcore.ConfigError, match="inside as_fp32"), opt.as_fp32():
                attempt()

    assert_same(micro_batches(attempts), micro_batches(lambda *_: None))


def test_frozen_weights_and_buffers_that_came_in_16_bits_are_fp32_inside():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).bfloat16()
    model[0].requires_grad_(False).register_buffer("table", torch.ones(2, dtype=torch.bfloat16))
    opt, before = mp.wrap(model, torch.optim.SGD(model[1].parameters()), precision="bf16"), state_dicts(model)[0]
    with torch.inference_mode(), opt.as_fp32():
        assert {x.dtype for x in model.state_dict().values()} == {model(torch.ones(4)).dtype} == {torch.float32}
    assert_same(model.state_dict(), before)


def test_the_model_autocasts_again_and_still_pickles():
    model, opt = train(*start("copy"), [0])
    before = model(X, 0)
    with opt.as_fp32():
        assert not torch.equal(model(X, 0), before)
    torch.save(model, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(X, 0), before)


@pytest.mark.parametrize("kind", ["copy", "split", "stochastic"])
def test_an_optimizer_sees_the_very_parameters_of_the_model_in_fp32(kind):
    model, seen = nn.Linear(4, 4), []

    class Watching(torch.optim.SGD):
        def step(self):
            seen.extend((p is model.weight, p.dtype, p.grad.dtype) for p in self.param_groups[0]["params"])
            model.weight.was_stepped = True

    opt = mp.wrap(model, Watching([model.weight]), precision=Policy("bf16", master=kind))
    model(torch.ones(4)).sum().backward()
    opt.step()
    assert seen == [(True, torch.float32, torch.float32)]
    assert model.weight.was_stepped
    assert model.weight.dtype is torch.bfloat16


@pytest.mark.parametrize("kind", ["param", "split"])
@EITHER
def test_a_cast_inside_is_undone(kind, average):
    model, opt = train(*start(kind), [0])
    model.register_buffer("table", torch.full([2], 0.1))
    before = copy.deepcopy([model.state_dict(), dict(opt.masters()), dict(opt.averages())])
    with opt.as_fp32(average=average):
        model.half()
    for found, expected in zip((model.state_dict(), opt.masters(), opt.averages()), before, strict=True):
        assert_same(found, expected)


def test_an_existing_average_is_brought_in_before_the_first_step():
    model, opt = start("copy")
    with opt.as_fp32(average=True):
        model.stem.load_state_dict(network(3).stem.state_dict())
    model.load_state_dict(network(4).state_dict())
    assert torch.equal(opt.averages()["stem.weight"], network(3).stem.weight)
    assert torch.equal(opt.averages()["experts.0.weight"], network(4).experts[0].weight)


def test_the_averages_of_all_the_optimizers_of_a_model_are_shown():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    first, second = (mp.wrap(model, torch.optim.SGD(x.parameters(), 1), precision="bf16", average=0.9) for x in model)
    model(torch.ones(4)).sum().backward()
    for opt in (first, second):
        opt.step()
    with first.as_fp32(average=True), second.as_fp32(average=True):
        assert_same(model.state_dict(), {**first.averages(), **second.averages()})

"""`.grad`, `gradients()`, micro-batches, and gradients that are sparse or have gradients of their own."""

import math
import random
from functools import cache, partial

import pytest
import torch
from torch import nn, optim

import mpcore
import mpcore.torch as mp
from mpcore.torch._optimizer import engine_of
from mpcore.torch._step.fused import FusedUpdater
from mpcore.torch._weights import sums
from tests.contract import INF, fixed
from tests.on_torch.driver import BOTH_MASTERS, ROUNDED, Run

pytestmark = BOTH_MASTERS


def test_gradients_are_unscaled_and_their_edits_count(backend):
    run = backend.start({"a": [0], "b": [0], "c": [0], "unused": [0]}, precision=fixed(1024), lr=1.0)
    run.backward(a=[2], b=[3], c=[4])
    gradients = run.opt.gradients()
    assert {name: (x.item(), x.dtype) for name, x in gradients.items()} == {
        name: (value, torch.float32) for name, value in {"a": 2, "b": 3, "c": 4}.items()
    }
    gradients["a"].mul_(1.0001)
    run.opt.gradients()["b"] = gradients["b"] * 0 + 7
    run.step()
    assert [x.item() for x in run.masters().values()] == pytest.approx([-2.0002, -7, -4, 0], rel=1e-7)
    assert run.opt.gradients() == {}


def test_a_backward_pass_after_an_edit_adds_to_it(backend):
    run = backend.start({"w": [0]}, precision=mpcore.Policy("fp16", loss_scale=1024), lr=1.0)
    run.backward(w=[3])
    run.opt.gradients()["w"].clamp_(-1, 1)
    run.step({"w": [-2.5]})
    assert run.masters()["w"] == 1.5


def test_an_edit_cannot_hide_an_overflow(backend):
    run = backend.start({"w": [0]}, precision=fixed(8))
    run.backward(w=[INF])
    run.opt.gradients()["w"].clamp_(-1, 1)
    run.step()
    assert run.stats.skipped


EDITS = {
    "assign": (lambda run: setattr(run.model.w, "grad", torch.full_like(run.model.w, 5)), 5),
    "data": (lambda run: run.model.w.grad.data.fill_(5), 5),
    "clip": (lambda run: nn.utils.clip_grad_value_(run.model.parameters(), 5), 5),
    "model.zero_grad": (lambda run: run.model.zero_grad(), 0),
    "model.zero_": (lambda run: run.model.zero_grad(set_to_none=False), 0),
    "opt.zero_": (lambda run: run.opt.zero_grad(set_to_none=False), 0),
}


@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_grad_is_what_counts(edit, exposed, backend):
    (change, value), run = EDITS[edit], backend.start({"w": [0]}, precision="bf16", lr=1.0)
    for more, total in [((), value), (({"w": [1]},), 2 * value + 1)]:
        run.backward(w=[256])
        run.backward(w=[1])  # 257 is no bf16 value.
        if exposed:
            run.opt.gradients()
        change(run)
        run.step(*more)
        assert run.masters()["w"] == -total


@ROUNDED
def test_a_sum_in_fp32_exists_only_for_several_micro_batches(backend):
    run = backend.start({"w": [0]}, precision="bf16")
    tracker = engine_of(run.opt).inners[0].weights[0].accumulator
    for _ in range(2):
        run.model(w=[1]).backward()
        assert tracker._kept is None
        run.model(w=[1]).backward()
        assert tracker._kept.dtype is torch.float32
        run.opt.step()
        run.model.zero_grad(set_to_none=False)
        assert tracker._kept is None


def test_users_hooks_and_autograd_grad_do_not_disturb_the_sum(backend):
    run = backend.start({"w": [0]}, precision="bf16", lr=1.0)
    run.model.w.register_hook(lambda gradient: gradient / 2)
    for gradient in (512, 2, 2):
        run.backward(w=[gradient])
        torch.autograd.grad(run.model(w=[64]), run.model.w)
    run.step()
    assert run.masters()["w"] == -258


def test_a_gradient_penalty_gets_the_right_gradient(backend):
    run = backend.start({"w": [3, 4]}, precision=fixed(1024), lr=1.0)
    x = torch.ones(2, device=backend.device, requires_grad=True)
    (inner,) = torch.autograd.grad(run.opt.scale((run.model.w * x).sum()), x, create_graph=True)
    penalty = ((inner / run.stats.scale).norm() - 1) ** 2
    run.opt.scale(penalty).backward()
    assert penalty == 16
    assert run.opt.gradients()["w"].tolist() == pytest.approx([4.8, 6.4], rel=1e-3)


def test_tied_weights_have_one_master(backend, path):
    def build():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)).to(backend.device)
        model[1].weight = model[0].weight
        nn.init.zeros_(model[0].weight)
        return Run(model, backend.wrap(model, optim.SGD(model.parameters(), lr=0.1), precision=fixed(1024)))

    run, resumed = build(), build()
    run.opt.scale(run.model[0].weight.sum() + 2 * run.model[1].weight.sum()).backward()
    run.step()
    run.save(path)
    resumed.load(path)
    assert resumed.model[0].weight is resumed.model[1].weight
    assert list(resumed.masters()) == ["0.weight"]
    assert resumed.masters()["0.weight"] == pytest.approx(-0.3)


@pytest.mark.parametrize("micro_batches", [[[3, 3]], [[3], [3]], [[3], [3], [4]]])
@pytest.mark.parametrize("optimizer", [optim.SGD, optim.SparseAdam])
def test_sparse_gradients_stay_sparse_and_their_duplicates_sum_in_fp32(optimizer, micro_batches):
    model = nn.Embedding(10, 2, sparse=True, _weight=torch.zeros(10, 2))
    opt = mpcore.torch.wrap(model, optimizer(model.parameters(), lr=1.0), precision=fixed(1024))
    for indices in micro_batches:
        opt.scale(model(torch.tensor(indices)).sum() * 40000 / 1024).backward()
    assert opt.gradients()["weight"].is_sparse
    opt.step()
    assert opt.masters()["weight"][3].tolist() == pytest.approx([-78.125 if optimizer is optim.SGD else -1] * 2)
    assert opt.stats.path.startswith("generic")


def test_torchs_clipping_functions_work_on_the_gradients(backend):
    run = backend.start({"w": [0, 0]}, precision=fixed(1024), lr=1.0)
    run.backward(w=[3, 4])
    assert nn.utils.clip_grad_norm_(run.opt.gradients().values(), 1) == 5
    run.step()
    assert run.masters()["w"] == pytest.approx([-0.6, -0.8])


def test_an_earlier_result_is_not_overwritten(backend):
    run = backend.start({"trunk": [0], "a": [0], "b": [0]}, precision=fixed(8))
    run.backward(trunk=[1], a=[2])
    first = run.opt.gradients()
    run.model.zero_grad()
    run.backward(trunk=[3], b=[4])
    assert (run.opt.gradients(), first) == ({"trunk": 3, "b": 4}, {"trunk": 1, "a": 2})


def test_edits_outlast_autograd_grad_and_may_give_a_first_gradient(backend):
    run = backend.start({"a": [0], "b": [0]}, precision=fixed(8), lr=1.0)
    run.backward(a=[1])
    gradients = run.opt.gradients()
    gradients["a"] += torch.autograd.grad(run.model(a=[3]), run.model.a)[0]
    gradients["b"] = gradients["typo"] = gradients["a"] * 2
    with pytest.raises(mpcore.ConfigError, match="found 'typo'"):
        run.step()
    del gradients["typo"]
    run.step()
    assert run.masters() == {"a": -4, "b": -8}


def test_a_gradient_of_zeros_without_memory_is_zero(backend):
    run = backend.start({"w": [1, 2]}, precision="fp32", lr=0.5, weight_decay=1.0)
    torch.sgn(run.model.w).sum().backward()
    run.step()
    assert run.masters()["w"].tolist() == [0.5, 1]


@ROUNDED
@pytest.mark.parametrize(("dtype", "kind"), [("fp16", "copy"), ("bf16", "copy"), ("bf16", "split")])
@pytest.mark.parametrize("transposed", [False, True])
def test_after_each_micro_batch_grad_is_the_fp32_sum_rounded_to_nearest_even(
    backend, dtype, kind, transposed, monkeypatch
):
    monkeypatch.setattr(sums, "_kernel", cache(sums._kernel.__wrapped__))  # Each back end has its own.
    torch.manual_seed(0)
    model = torch.nn.Linear(67, 41, bias=False, device=backend.device)
    opt = mp.wrap(model, torch.optim.SGD(model.parameters()), precision=mpcore.Policy(dtype, master=kind))
    total = torch.zeros(41, 67, device=backend.device)
    for _ in range(6):
        gradient = (torch.randn_like(total) * 4 ** torch.randint_like(total, -4, 3)).to(model.weight.dtype)
        gradient[0, :3] = torch.tensor([math.inf, 0, 65000])
        model.weight.backward(gradient.t().contiguous().t() if transposed else gradient)
        (model.weight * gradient).sum().backward()
        total = total + gradient + gradient
        assert torch.equal(model.weight.grad, total.to(gradient.dtype))
    assert engine_of(opt).inners[0].weights[0].accumulator._kept.itemsize == (2 if kind == "split" else 4)
    assert sums._kernel(gradient.dtype, kind == "split", total.device)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5)])
def test_parameters_without_gradients_are_passed_over_with_no_new_tables(backend, kind, monkeypatch):
    choice, sizes = random.Random(0), [0, 1, 3, 130, 5, 2]
    ours, theirs = (torch.nn.ParameterList(torch.ones(n, device=backend.device) for n in sizes) for _ in range(2))
    opt, plain = (
        mp.wrap(ours, kind(ours.parameters()), precision="fp32", fused=backend.path != "generic"),
        kind(theirs.parameters()),
    )
    for step in range(7):
        if step == 3:  # By now each has had a gradient.
            monkeypatch.setattr(FusedUpdater, "_build", None)
        chosen = range(step, 6, 3) if step < 3 else choice.sample(range(6), step - 3)
        for place, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad = b.grad = torch.full_like(a, choice.random()) if place in chosen else None
        opt.step()
        plain.step()
        torch.testing.assert_close(list(ours), list(theirs))
        assert len(opt.state) == len(plain.state)


def test_an_edited_gradient_keeps_nothing_of_its_compact_sum():
    model = torch.nn.Linear(1, 1, bias=False)
    opt = mp.wrap(model, torch.optim.SGD(model.parameters()), precision=mpcore.Policy("bf16", master="split"))
    for gradient in (1, 2**-9):
        opt.scale(model.weight.sum() * gradient).backward()
    model.weight.grad = torch.ones_like(model.weight)
    opt.scale(-model.weight.sum()).backward()
    assert model.weight.grad == 0


def test_fp32_gradients_of_a_16_bit_weight_add_up_by_themselves():
    model = torch.nn.Linear(200, 200, bias=False)
    opt = mp.wrap(model, torch.optim.SGD(model.parameters()), precision=mpcore.Policy("bf16", master="copy"))
    model.weight.grad_dtype = torch.float32
    for _ in range(3):
        opt.scale(model.weight.sum()).backward()
    assert (model.weight.grad == 3).all()

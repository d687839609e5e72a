"""An fp32 `.grad` is at true scale, and a step never takes gradients for what they are not."""

import random
import threading

import pytest
import torch
from torch import nn, optim

import mpcore
import mpcore.torch as mp
from tests.contract import INF, fixed
from tests.on_torch.driver import Run, Weights


def grads(model):
    return {name: p.grad.item() for name, p in model.named_parameters() if p.grad is not None}


def test_grad_is_true_after_each_backward_pass_in_step_hooks_and_after_the_step(backend):
    run, seen = backend.start({"w": [0]}, precision=fixed(1024), lr=1.0), []
    if backend.master == "copy":
        pytest.skip("a 16-bit .grad stays scaled")
    run.opt.register_step_pre_hook(lambda *_: seen.append(grads(run.model)))
    for gradient in (2**-30, 2**-29):
        run.backward(w=[gradient])
        seen.append(grads(run.model))
    run.opt.step()
    assert [each["w"] * 2**30 for each in (*seen, grads(run.model))] == [1, 3, 3, 3]
    run.opt.step()  # On the same gradients.
    assert run.masters()["w"] == -6 * 2**-30


def start(weights=None, held=None, scale=1024):
    model = Weights(weights or {"a": [0], "b": [0]})
    parameters = [getattr(model, name) for name in held] if held else model.parameters()
    return Run(model, mp.wrap(model, optim.SGD(parameters, lr=1.0), precision=fixed(scale)))


def test_the_usual_clipping_gives_the_clipped_step_with_parameters_outside_the_optimizer_too():
    run = start(held="a")
    run.backward(a=[3], b=[4])
    assert nn.utils.clip_grad_norm_(run.model.parameters(), 1) == 5
    run.step()
    assert run.masters()["a"] == pytest.approx(-0.6)


@pytest.mark.parametrize("more", [[], [{"w": [1]}]])
def test_a_clamp_of_grad_hides_no_overflow(backend, more):
    if backend.master == "copy":
        pytest.skip("a 16-bit .grad stays scaled")
    run = backend.start({"w": [0]}, precision=fixed(8), lr=1.0)
    run.backward(w=[INF])
    nn.utils.clip_grad_value_(run.model.parameters(), 1)
    run.step(*more)
    assert (run.stats.skipped, run.stats.scale, run.stats.overflowed) == (True, 4, ("w",))
    run.backward(w=[INF])
    run.model.zero_grad()
    run.step({"w": [2]})
    assert run.masters()["w"] == -2


def through_a_grad_scaler(run):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(run.model(a=[1])).backward()
    scaler.unscale_(run.opt)


def past_a_dropped_result(run):
    run.opt.scale(loss := run.model(a=[1]))
    loss.backward()


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize(
    "backward", [lambda run: run.model(a=[1]).backward(), through_a_grad_scaler, past_a_dropped_result]
)
def test_a_loss_that_was_not_scaled_is_refused(backward, earlier):
    run = start()
    for _ in range(earlier):
        run.step({"a": [0]})
    backward(run)
    assert run.stats.scale == 1024
    with pytest.raises(mpcore.ConfigError, match=r"opt\.scale\(loss\)"):
        run.opt.step()
    assert (run.masters()["a"], run.stats.steps) == (0, earlier)
    run.opt.zero_grad(set_to_none=False)
    run.opt.step()  # Zeros have every scale.


def test_a_loss_cannot_be_scaled_twice():
    run = start()
    with pytest.raises(mpcore.ConfigError, match="scaled already"):
        start().opt.scale(run.opt.scale(run.model(a=[1])))


@pytest.mark.parametrize("together", [False, True])
def test_two_optimizers_with_their_own_scales_get_true_gradients(together):
    first, second = start(scale=1024), start(scale=4)
    if together:  # Each loss reaches its own parameters, in one pass.
        (first.opt.scale(first.model(a=[3])) + second.opt.scale(second.model(a=[5]))).backward()
    else:
        first.opt.scale(first.model(a=[1]) + second.model(a=[2])).backward()
        assert grads(second.model) == {"a": 2}
        with pytest.raises(mpcore.ConfigError, match="wrap them together"):
            second.opt.step()
        second.opt.scale(first.model(a=[2]) + second.model(a=[3])).backward()
    first.step()
    second.step()
    assert (first.masters()["a"], second.masters()["a"]) == (-3, -5)


@pytest.mark.parametrize("put", [lambda p, g: setattr(p, "grad", g), lambda p, g: p.grad.copy_(g)])
def test_what_autograd_grad_gives_is_scaled_and_may_be_assigned(put):
    run = start()
    run.backward(a=[1])
    for _ in range(2):
        run.opt.step()
        put(run.model.a, torch.autograd.grad(run.opt.scale(run.model(a=[2])), run.model.a)[0])
    assert (run.masters()["a"], run.opt.gradients()["a"]) == (-3, 2)


def test_an_edit_that_may_be_of_either_scale_is_refused():
    run = start()
    run.backward(a=[1])
    (scaled,) = torch.autograd.grad(run.opt.scale(run.model(a=[2])), run.model.a)
    assert grads(run.model) == {"a": 1}
    run.model.a.grad += scaled
    with pytest.raises(mpcore.ConfigError, match="scale is unknown"):
        run.opt.step()


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError


def test_any_sequence_of_passes_adds_up_as_in_fp32():
    def raising(scale, model):
        with pytest.raises(torch.OutOfMemoryError):
            scale(Fails.apply(model(a=[7]))).backward()

    actions = [
        lambda scale, model: scale(model(a=[1], b=[2])).backward(),
        lambda scale, model: scale(model(b=[4])).backward(inputs=[model.b]),
        lambda scale, model: torch.autograd.backward(scale([model(a=[8]), model(b=[16])])),
        lambda scale, model: torch.autograd.grad(scale(model(a=[32])), model.a),
        lambda scale, model: scale(model(a=[64])),
        lambda scale, model: model.zero_grad(),
        lambda scale, model: model.zero_grad(set_to_none=False),
        raising,
    ]
    for seed in range(60):
        run, plain = start(), Weights({"a": [0], "b": [0]})
        for action in (*random.Random(seed).choices(actions, k=6), actions[0]):
            action(run.opt.scale, run.model)
            action(lambda loss: loss, plain)
        assert grads(run.model) == grads(plain), seed


@pytest.mark.filterwarnings("ignore:Using backward")
def test_sparse_complex_and_differentiable_gradients_are_true_too():
    model = nn.Embedding(3, 1, sparse=True)
    model.z, model.w = (
        nn.Parameter(torch.ones(1, dtype=torch.complex64)),
        nn.Parameter(torch.ones(1, dtype=torch.float64)),
    )
    opt = mp.wrap(model, optim.SGD(model.parameters()), precision=fixed(1024))
    for _ in range(2):
        opt.scale(model(torch.tensor([1])).sum() + (model.z * 3j).real.sum()).backward()
    opt.scale((model.w**3).sum()).backward(create_graph=True)
    assert (model.weight.grad.to_dense()[1], model.z.grad, model.w.grad) == (2, -6j, 3)
    assert torch.autograd.grad(model.w.grad.sum(), model.w)[0] == 6


def test_a_group_that_was_added_to_the_inner_optimizer_is_unscaled():
    model, outside = Weights({"a": [0]}), nn.Parameter(torch.zeros(()))
    opt = mp.wrap(model, inner := optim.SGD(model.parameters(), lr=1.0), precision=fixed(1024))
    inner.add_param_group({"params": [outside]})
    opt.scale(model(a=[1]) + 2 * outside).backward()
    opt.step()
    assert (model.a, outside) == (-1, -2)


def test_a_16_bit_parameter_that_thaws_is_stepped_right_and_cannot_be_clipped_wrongly():
    model = Weights({"a": [0], "b": [0]})
    model.b.requires_grad_(False).data = model.b.data.half()
    run = Run(model, mp.wrap(model, optim.SGD(model.parameters(), lr=1.0), precision=fixed(1024)))
    model.requires_grad_(True)
    run.step({"a": [3], "b": [2**-30]})
    assert run.masters() == {"a": -3, "b": -(2**-30)}
    run.backward(a=[3], b=[4])
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(mpcore.ConfigError, match="is scaled, and was edited"):
        run.opt.step()


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_loss_may_be_scaled_in_a_compiled_function(compiler):
    torch.compiler.reset()
    run = start()
    scaled = torch.compile(lambda x: run.opt.scale((run.model.a * x).sum()), backend=compiler, fullgraph=True)
    for values in ([1, 2], [INF], [4]):
        for x in values:
            scaled(torch.tensor(float(x))).backward()
        assert grads(run.model) == {"a": sum(values)}
        run.step()
    assert (run.masters()["a"], run.stats.scale) == (-7, 512)


def in_two_pieces(run):
    detached = (output := run.model(a=[1])).detach().requires_grad_()
    run.opt.scale(detached * 3).backward()
    return output, detached.grad


def test_a_pass_that_goes_on_from_a_scaled_gradient_is_refused_and_its_remedy_is_right():
    run = start()
    torch.autograd.backward(*in_two_pieces(run))
    run.backward(b=[1])
    with pytest.raises(mpcore.ConfigError, match=r"\(h \* g\)"):
        run.opt.step()
    run.model.zero_grad()
    output, gradient = in_two_pieces(run)
    run.opt.scale(output * gradient / run.opt.stats.scale).backward()
    run.opt.step()
    assert run.masters()["a"] == -3


@pytest.mark.parametrize("before", [lambda x, a: torch.autograd.grad(x, a), lambda x, _: x.backward()])
@pytest.mark.parametrize("clears", [False, True])
def test_a_bare_loss_after_a_scaled_one_is_refused(before, clears):
    run = start()
    before(run.opt.scale(run.model(a=[1])), run.model.a)
    if clears:
        run.opt.zero_grad()
    run.model(a=[1]).backward()
    with pytest.raises(mpcore.ConfigError, match=r"opt\.scale\(loss\)"):
        run.opt.step()


def test_an_attack_that_leaves_the_gradients_alone_needs_no_scale():
    opt = mp.wrap(model := nn.Linear(1, 1), optim.SGD(model.parameters(), 1), precision=fixed(8))
    opt.scale(model(x := torch.ones(1, requires_grad=True))).backward()
    model.requires_grad_(False)(x).backward()
    torch.autograd.grad(model.requires_grad_()(x), x)
    opt.step()
    assert opt.stats.grad_norm == 2**0.5


def test_true_gradients_may_be_gathered_and_assigned_or_come_from_elsewhere():
    run = start()
    run.backward(a=[3])
    gathered = run.model.a.grad.clone()
    run.opt.zero_grad()
    run.model.a.grad = gathered
    run.step()
    run.opt.gradients()["a"] = gathered
    run.step()
    assert run.masters()["a"] == -6


def test_a_plain_optimizer_beside_the_model_gets_true_gradients_and_no_overflow():
    run, plain = start(), optim.SGD([centre := nn.Parameter(torch.ones(1))], 1)
    run.opt.scale(run.model(a=[1]) + 3 * centre.sum()).backward()
    plain.step()
    run.opt.scale(run.model(a=[1]) + INF * centre.sum()).backward()
    with pytest.raises(mpcore.ConfigError, match="Wrap them together"):
        plain.step()
    assert centre == -2


def test_a_search_may_follow_another_optimizer_that_left_gradients():
    run = start()
    run.backward(a=[1])
    run.opt.step()
    search = mp.wrap(run.model, optim.LBFGS([run.model.a]), precision=fixed(1))

    def closure():
        search.zero_grad()
        search.scale(loss := (run.model.a - 2).square().sum()).backward()
        return loss

    search.step(closure)
    assert run.model.a.item() == pytest.approx(2)


def test_compiled_autograd_is_refused_under_a_scale():
    run = start()
    loss = run.opt.scale(run.model(a=[1]))
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph), pytest.raises(mpcore.ConfigError, match="bf16"):
        loss.backward()


def test_grad_is_true_after_a_backward_pass_that_fails():
    run = start()
    run.backward(a=[3])
    with pytest.raises(torch.OutOfMemoryError):
        run.opt.scale(Fails.apply(run.model(a=[1]))).backward()
    assert grads(run.model) == {"a": 3}


def test_a_run_in_another_thread_is_no_part_of_a_backward_pass():
    run, other = start(), mp.wrap(model := nn.Linear(1, 1), optim.SGD(model.parameters()), precision="bf16")

    def step_elsewhere(_):
        (thread := threading.Thread(target=other.step)).start()
        thread.join()

    (loss := run.model(a=[3])).register_hook(step_elsewhere)
    run.opt.scale(loss).backward()
    assert grads(run.model) == {"a": 3}

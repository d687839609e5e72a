"""Optimizers in the styles of well-known third-party ones, against themselves in plain fp32."""

import pytest
import torch
from torch import nn, optim

import mpcore
import mpcore.torch as mp
from tests.contract import INF, fixed
from tests.on_torch.driver import BOTH_MASTERS, Run, Weights

pytestmark = BOTH_MASTERS


class Sam(optim.Optimizer):
    """Climbs, evaluates again, and steps from where it was. It clears the gradients itself."""

    def __init__(self, parameters, set_to_none=True):
        super().__init__(parameters, {})
        self.base = optim.SGD(self.param_groups, lr=0.125)
        self.param_groups, self.rho, self.set_to_none = self.base.param_groups, 0.25, set_to_none

    @torch.no_grad()
    def first_step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["old"] = p.data.clone()
            p.add_(self.rho * p.grad.sign())
        self.zero_grad(self.set_to_none)

    def second_step(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p]["old"]
        self.base.step()
        self.zero_grad(self.set_to_none)

    def step(self, closure=None):
        self.first_step()
        closure()
        self.second_step()

    def get_rho(self):
        return self.rho


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("precision", "form"), [(fixed(8), "closure"), ("bf16", "calls"), ("fp32", "calls")])
def test_sam_takes_its_plain_steps(precision, form, set_to_none):
    def trained(wrap):
        model = Weights({"w": [1.0]})
        opt = wrap(model, Sam(model.parameters(), set_to_none))
        opt.rho = 0.5

        def backward():
            getattr(opt, "scale", lambda x: x)(model.w.float().square().sum()).backward()

        for _ in range(2):
            backward()
            opt.step(backward) if form == "closure" else (opt.first_step(), backward(), opt.second_step())
        return model.w.item()

    assert trained(lambda *both: mp.wrap(*both, precision=precision)) == trained(lambda _, opt: opt) == 0.34375


def test_a_method_that_steps_is_refused_where_it_would_have_to_skip():
    for precision, gradient in [("fp16", 0.5), ("bf16", INF)]:
        model = Weights({"w": [1.0]})
        run = Run(model, mp.wrap(model, Sam(model.parameters()), precision=precision))
        run.backward(w=[gradient])
        with pytest.raises(mpcore.ConfigError, match=r"step\(closure\)"):
            run.opt.first_step()
        assert run.masters()["w"] == 1


def test_a_method_that_only_looks_leaves_a_graph_intact():
    model = Weights({"w": [3.0]})
    opt = mp.wrap(model, Sam(model.parameters()), precision="bf16")
    loss = (model.w * model.w).sum()
    assert opt.get_rho() == 0.25
    loss.backward()
    assert model.w.grad == 6


class Outer(optim.Optimizer):
    """Wraps another, as Lookahead does, without initialising its base class."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None, times=1):
        for _ in range(times):
            self.inner.step()


def test_an_optimizer_around_another_gets_its_arguments():
    model = Weights({"w": [1.0]})
    run = Run(model, mp.wrap(model, Outer(optim.SGD(model.parameters(), lr=2**-12)), precision="bf16"))
    run.backward(w=[1])
    run.opt.step(times=3)
    run.opt.zero_grad()
    assert run.masters()["w"] == 1 - 3 * 2**-12


def test_dtypes_devices_and_sparse_tensors_are_saved(path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(5, 2, sparse=True)
        model.register_buffer("graph", torch.randn(3, 3).relu().to_sparse())
        group = {"params": model.parameters(), "kind": (torch.bfloat16, torch.device("cpu")) if seed else None}
        return model, mp.wrap(model, optim.SGD([group], momentum=0.9), precision="bf16")

    def step(model, opt):
        model(torch.tensor([1, 1, 3])).sum().backward()
        opt.step()
        opt.zero_grad()
        return dict(opt.masters()), model.graph

    first, second = build(1), build(0)
    step(*first)
    mp.save(path, *first, extra=torch.float16)
    assert mp.load(path, *second) is torch.float16
    assert mpcore.Checkpoint.read(path).extra == ("torch.dtype", "torch.float16")
    assert second[1].param_groups[0]["kind"] == (torch.bfloat16, torch.device("cpu"))
    torch.testing.assert_close(step(*second), step(*first), rtol=0, atol=0)

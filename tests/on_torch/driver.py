"""PyTorch in the terms of the contract suite."""

import io
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

import mpcore.torch as mp
from mpcore._policy import as_policy

OWN = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop", "adagrad": "Adagrad"}
BOTH_MASTERS = pytest.mark.usefixtures("master")
ROUNDED = pytest.mark.parametrize("master", ["copy"], indirect=True)  # For what only 16-bit weights have.


def under(master, precision):
    """The policy, with `master` in the place of the default."""
    policy = as_policy(precision)
    return replace(policy, master=master) if policy.master == "param" else policy


@contextmanager
def activate(path):
    path, master = path.removesuffix("-copy"), "copy" if path.endswith("-copy") else "param"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mpcore.torch._base.modules._SMALL", -1)  # The suite's tiny weights stand for large ones.
        if path.endswith("interpreted"):
            patch.setenv("TRITON_INTERPRET", "1")
        reported = "generic" if path.endswith("generic") else "numba" if path == "numba" else "triton"
        yield Driver(reported, "cuda" if path.startswith("cuda") else "cpu", master)


@dataclass
class Driver:
    path: str
    device: str
    master: str = "param"
    precisions = ("fp16", "bf16")
    raises_on_stall = True

    def wrap(self, model, optimizer, *, precision, **options):
        return mp.wrap(
            model, optimizer, precision=under(self.master, precision), fused=self.path != "generic", **options
        )

    def model(self, **weights):
        return Weights(weights).to(self.device)

    def start(self, weights, optimizer="sgd", *, precision="fp16", clip_norm=None, **options):
        model = self.model(**weights)
        if isinstance(optimizer, str):
            plain = getattr(torch.optim, OWN[optimizer])(model.parameters(), **options)
        else:
            plain = mp.from_rule(optimizer, model.parameters())
        opt = self.wrap(model, plain, precision=precision, clip_norm=clip_norm)
        if self.master != "param" and as_policy(precision).dtype != "fp32":
            assert all(parameter.itemsize == 2 for parameter in model.parameters())
        return Run(model, opt)


class Weights(nn.Module):
    """Bare parameters, and a loss that has the gradients it is given."""

    def __init__(self, weights):
        super().__init__()
        for name, values in weights.items():
            self.register_parameter(name, nn.Parameter(torch.tensor(np.array(values, np.float32))))

    def forward(self, **gradients):
        return sum(
            (
                getattr(self, name).float()
                * torch.as_tensor(values, dtype=torch.float32).to(getattr(self, name).device)
            ).sum()
            for name, values in gradients.items()
        )


@dataclass
class Run:
    model: Weights
    opt: torch.optim.Optimizer

    @property
    def stats(self):
        return self.opt.stats

    def backward(self, **gradients):
        self.opt.scale(self.model(**gradients)).backward()

    def step(self, *micro_batches):
        for gradients in micro_batches:
            self.backward(**gradients)
        self.opt.step()
        self.opt.zero_grad()

    def masters(self):
        return {name: value.cpu().numpy() for name, value in self.opt.masters().items()}

    def weights(self):
        return {name: value.detach().float().cpu().numpy().copy() for name, value in self.model.named_parameters()}

    def edit(self, name, values):
        getattr(self.model, name).data.copy_(torch.as_tensor(values))

    def save(self, path, extra=None):
        mp.save(path, self.model, self.opt, extra=extra)

    def load(self, path):
        return mp.load(path, self.model, self.opt)

    def native_state(self):
        torch.save([self.model.state_dict(), self.opt.state_dict()], buffer := io.BytesIO())
        return buffer.getvalue()

    def load_native_state(self, state):
        model, opt = torch.load(io.BytesIO(state), weights_only=True)
        self.model.load_state_dict(model)
        self.opt.load_state_dict(opt)

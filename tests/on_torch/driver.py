"""PyTorch in the terms of the contract suite."""

import io
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import mpcore.torch as mp

OWN = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop", "adagrad": "Adagrad"}


@contextmanager
def activate(path):
    with pytest.MonkeyPatch.context() as patch:
        if path.endswith("interpreted"):
            patch.setenv("TRITON_INTERPRET", "1")
        reported = "generic" if path.endswith("generic") else "numba" if path == "numba" else "triton"
        yield Driver(reported, "cuda" if path.startswith("cuda") else "cpu")


@dataclass
class Driver:
    path: str
    device: str
    precisions = ("fp16", "bf16")
    raises_on_stall = True

    def wrap(self, model, optimizer, **options):
        return mp.wrap(model, optimizer, fused=self.path != "generic", **options)

    def model(self, **weights):
        return Weights(weights).to(self.device)

    def start(self, weights, optimizer="sgd", *, precision="fp16", clip_norm=None, **options):
        model = self.model(**weights)
        if isinstance(optimizer, str):
            plain = getattr(torch.optim, OWN[optimizer])(model.parameters(), **options)
        else:
            plain = mp.from_rule(optimizer, model.parameters())
        return Run(model, self.wrap(model, plain, precision=precision, clip_norm=clip_norm))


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

"""What the apex layer's tests share."""

import io

import torch
from torch import nn

from mpcore.torch.apex import amp


class Weights(nn.Module):
    """Bare parameters, and a loss that has the gradients it is given."""

    def __init__(self, **weights):
        super().__init__()
        for name, values in weights.items():
            self.register_parameter(name, nn.Parameter(torch.as_tensor(values, dtype=torch.float32).clone()))

    def loss(self, **gradients):
        pairs = ((getattr(self, name), torch.as_tensor(values)) for name, values in gradients.items())
        return sum((weight.float() * values.to(weight.device)).sum() for weight, values in pairs)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 2))


def batch(step):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(step))


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(model(batch(step).to(model[0].weight.device)).float().square().mean() * 1e-3, optimizer)
        optimizer.step()


def masters(optimizer):
    return [master.detach().clone() for master in amp.master_params(optimizer)]


def scale(loss_id=0):
    return amp._amp_state.loss_scalers[loss_id].loss_scale()


def through_a_file(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

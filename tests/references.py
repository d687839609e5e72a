"""Outside references: the optimizer that each built-in rule must equal, and other tools' loss scales."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import numpy as np

from mpcore import rules
from tests.contract import random_arrays

_RECORDED = json.loads((Path(__file__).parent / "data" / "scaler_traces.json").read_text())
OVERFLOW, TRACES = _RECORDED["overflow"], _RECORDED["traces"]
SIZES = [1.0, 2.0**-24]  # Only tiny gradients show where `eps` sits.


@dataclass
class Case:
    id: str
    rule: object
    reference: Callable  # From the start and each step's gradients, to the weights after them.


def gradients_of(shapes, size, steps):
    """Gradients that lose nothing on their way through fp16 at a loss scale of 1 / size."""
    drawn = (random_arrays(shapes, 100 + step) for step in range(steps))
    return [{k: x.astype(np.float16).astype(np.float32) * np.float32(size) for k, x in each.items()} for each in drawn]


def assert_same_path(found, expected, start):
    """Equal to a small share of the distance moved, give or take the rounding of the weights themselves."""
    for name, value in expected.items():
        moved = np.abs(value - start[name]).max()
        assert moved > 0
        np.testing.assert_allclose(found[name], value, rtol=5e-7, atol=1e-4 * moved, err_msg=name)


def by_torch(name, **options):
    def run(start, steps):
        import torch

        parameters = {key: torch.nn.Parameter(torch.tensor(value)) for key, value in start.items()}
        optimizer = getattr(torch.optim, name)(parameters.values(), **options)
        for gradients in steps:
            for key, parameter in parameters.items():
                parameter.grad = torch.tensor(gradients[key])
            optimizer.step()
        return {key: parameter.detach().numpy() for key, parameter in parameters.items()}

    return run


def by_optax(name, *args, **options):
    def run(start, steps):
        import optax

        transformation, weights = attrgetter(name)(optax)(*args, **options), start
        state = transformation.init(weights)
        for gradients in steps:
            updates, state = transformation.update(gradients, state, weights)
            weights = optax.apply_updates(weights, updates)
        return {key: np.asarray(value) for key, value in weights.items()}

    return run


def as_torch(id, rule, name, **options):
    return Case(id, rule(**options), by_torch(name, **options))


CASES = [
    as_torch("sgd", rules.sgd, "SGD", lr=1.0),
    as_torch("momentum", rules.sgd, "SGD", lr=1.0, momentum=0.9, dampening=0.3, weight_decay=0.01),
    as_torch("nesterov", rules.sgd, "SGD", lr=1.0, momentum=0.9, nesterov=True, maximize=True),
    as_torch("adam", rules.adam, "Adam", lr=0.01, weight_decay=1e-6),
    Case("amsgrad", rules.adam(beta1=0, beta2=0.5, amsgrad=True), by_torch("Adam", betas=(0.0, 0.5), amsgrad=True)),
    as_torch("adamw", rules.adamw, "AdamW", lr=0.01, weight_decay=0.1),
    Case("radam", rules.radam(lr=1, beta2=0.9), by_torch("RAdam", lr=1.0, betas=(0.9, 0.9))),
    as_torch("nadam", rules.nadam, "NAdam", lr=0.01, momentum_decay=0.5, weight_decay=1e-6),
    as_torch("adamax", rules.adamax, "Adamax", lr=0.01, weight_decay=1e-6, maximize=True),
    as_torch("adadelta", rules.adadelta, "Adadelta", lr=10.0, weight_decay=1e-6),
    Case("nadam-optax", rules.nadam(lr=0.01, momentum_decay=None), by_optax("nadam", 0.01)),
    Case("ademamix", rules.ademamix(lr=0.01, beta3=0.99), by_optax("contrib.ademamix", 0.01, b3=0.99)),
    as_torch("rmsprop", rules.rmsprop, "RMSprop"),
    as_torch("centered", rules.rmsprop, "RMSprop", centered=True, momentum=0.5, weight_decay=1e-6),
    as_torch("adagrad", rules.adagrad, "Adagrad", lr_decay=0.1, weight_decay=1e-6),
    Case("lamb", rules.lamb(lr=0.01, weight_decay=0.01), by_optax("lamb", 0.01, weight_decay=0.01)),
    Case("lars", rules.lars(lr=1, weight_decay=1e-6), by_optax("lars", 1.0, weight_decay=1e-6)),
    Case("lion", rules.lion(lr=0.01, weight_decay=0.1), by_optax("lion", 0.01, weight_decay=0.1)),
    Case(
        "rmsprop-optax",
        rules.rmsprop(beta2=0.9, momentum=0.5, eps_in_sqrt=True, lr_in_momentum=True),
        by_optax("rmsprop", 0.01, momentum=0.5),
    ),
    Case("adagrad-optax", rules.adagrad(lr=1, eps=1e-7, initial_sum=0.1, eps_in_sqrt=True), by_optax("adagrad", 1.0)),
]

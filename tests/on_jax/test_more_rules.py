"""RAdam, NAdam, Adamax, Adadelta, AdEMAMix and Muon: their state moves between Optax, rules and PyTorch."""

import jax
import numpy as np
import optax
import pytest
import torch

import mpcore
import mpcore.jax as mp
import mpcore.torch
from mpcore import rules
from mpcore.checkpoint.conversion import convert
from mpcore.jax import _dialects
from tests.on_jax import bits, quickly, stepper, tree
from tests.on_jax.test_old_files import save_msgpack

PAIRS = {
    "radam": (optax.radam(0.1, b2=0.9), rules.radam(lr=0.1, beta2=0.9, eps_before_correction=False)),
    "nadam": (optax.nadam(0.1), rules.nadam(lr=0.1, momentum_decay=None)),
    "adamax": (optax.adamax(0.1), rules.adamax(lr=0.1)),
    "adadelta": (optax.adadelta(10.0), rules.adadelta(lr=10.0)),
    "ademamix": (optax.contrib.ademamix(0.1, b3=0.95), rules.ademamix(lr=0.1, beta3=0.95)),
}


def fresh(tx):
    return tree(0), tx.init(tree(0))


def trainer(tx):
    step = quickly(stepper(tx, scaled=False))

    def train(run, seeds):
        for seed in seeds:
            run = step(*run[:2], tree(seed))
        return run

    return train


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), found, expected)


@pytest.mark.parametrize("name", PAIRS)
def test_a_run_passes_from_optax_to_the_rule_and_back(name, path):
    theirs, ours = PAIRS[name][0], mp.from_rule(PAIRS[name][1])
    train = trainer(theirs)
    save_msgpack(path, dict(zip(("params", "opt_state"), run := train(fresh(theirs), range(4)), strict=True)))
    mp.save(path, *trainer(ours)(mp.load(path, *fresh(ours)), range(4, 8)))
    assert_close(train(mp.load(path, *fresh(theirs)), range(8, 10))[0], train(run, range(4, 10))[0])


@pytest.mark.parametrize(("name", "option"), [("radam", "eps_before_correction"), ("nadam", "momentum_decay")])
def test_a_move_between_optaxs_form_and_pytorchs_warns(name, option, path):
    sides = PAIRS[name][0], mp.from_rule(getattr(rules, name)())
    for saved, live in (sides, sides[::-1]):
        mp.save(path, *fresh(saved))
        with pytest.warns(UserWarning, match=f"saved with {option}="):
            mp.load(path, *fresh(live))


def in_pytorch(optimizer, bias=True, **options):
    model = torch.nn.ModuleDict({"dense": torch.nn.Linear(4, 3, bias=bias)})
    opt = optimizer(model.parameters(), **options)

    def train(seeds):
        for grads in (tree(seed)["dense"] for seed in seeds):
            for parameter, key in zip(model.parameters(), ("kernel", "bias"), strict=False):
                parameter.grad = torch.tensor(np.array(grads[key].T))
            opt.step()
        return model["dense"].weight.detach().numpy().T

    return model, opt, train


def test_nadams_product_is_saved_and_moves_to_pytorch_and_back(path):
    tx = mp.from_rule(rules.nadam(lr=0.1, momentum_decay=0.5))
    *theirs, train_theirs = in_pytorch(torch.optim.NAdam, lr=0.1, momentum_decay=0.5)
    mp.save(path, *(run := (train := trainer(tx))(fresh(tx), range(2))))
    assert bits(mp.load(path, *jax.eval_shape(lambda: run))[:2]) == bits(run)
    mpcore.torch.load(path, *theirs)
    train_theirs([2])
    mpcore.torch.save(path, *theirs)
    assert_close(train(mp.load(path, *jax.eval_shape(lambda: run)), [3])[0], train(run, [2, 3])[0])


@pytest.mark.filterwarnings("ignore:.*Optax does not show its optimizer")
def test_muons_momentum_moves_to_pytorch_and_back(path):
    tx, kernel = optax.contrib.muon(0.1), lambda seed: {"dense": {"kernel": tree(seed)["dense"]["kernel"]}}
    step, run = quickly(stepper(tx, scaled=False)), (kernel(0), tx.init(kernel(0)))
    *theirs, train_theirs = in_pytorch(torch.optim.Muon, bias=False)
    mp.save(path, *(run := step(*run, kernel(1))))
    with pytest.raises(mpcore.CheckpointError, match="expected one of Optax's optimizers"):
        convert(path, path.with_name("state.msgpack"), to="flax")
    mpcore.torch.load(path, *theirs)
    train_theirs([2])
    mpcore.torch.save(path, *theirs)
    found, expected = mp.load(path, *run)[1], step(*run, kernel(2))[1]
    assert_close(*(state.inner_states["muon"].inner_state[0].mu for state in (found, expected)))


@pytest.mark.parametrize(
    "tx", [optax.chain(optax.scale_by_adadelta(), optax.adam(0.1)), PAIRS["ademamix"][0], optax.contrib.muon(0.1)]
)
def test_a_file_from_before_their_states_were_known_loads_whole(tx, path, monkeypatch):
    leaves, structure = jax.tree.flatten(tx.init(tree(0)))
    run = tree(0), structure.unflatten([x + k * x.ndim for k, x in enumerate(leaves)])
    with monkeypatch.context() as earlier:
        for state in ("ScaleByAdaDeltaState", "ScaleByAdemamixState", "MuonState"):
            earlier.delitem(_dialects._DIALECTS, state)
        mp.save(path, *run)
    assert bits(mp.load(path, *fresh(tx))[:2]) == bits(run)

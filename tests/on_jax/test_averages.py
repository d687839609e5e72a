"""The moving average of the weights, against the same formula in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpcore
import mpcore.jax as mp
from mpcore import rules
from tests.on_jax import QUICK, bits, gap, quickly, spoiled, stepper, tree

SGD = optax.sgd(1e-3, momentum=0.5)


def by_name(params):
    return {f"dense.{key}": np.asarray(x, float) for key, x in params["dense"].items()}


@pytest.mark.parametrize(
    ("master", "plain", "accumulate"),
    [
        ("param", SGD, 2),
        ("copy", mp.from_rule(rules.sgd(lr=1e-3)), 1),
        ("split", SGD, 1),
        ("stochastic", optax.sgd(0.1), 1),
    ],
)
def test_it_follows_the_masters_waits_on_a_skip_and_resumes(master, plain, accumulate, path):
    tx = mp.wrap(plain, precision=mpcore.Policy("bf16", master=master), accumulate=accumulate, average=0.75)
    dtype = np.float32 if master == "param" else jnp.bfloat16
    params, state, step = tree(0, dtype=dtype), tx.init(tree(9, dtype=dtype)), quickly(stepper(tx))
    expected = by_name(params)  # These weights came after `init`.
    assert gap(by_name(mp.averages(params, state)), expected) == 0
    for grads in (spoiled(tree(0)), tree(1), spoiled(tree(0)), tree(2), tree(3)):
        for _ in range(accumulate):
            params, state = step(params, state, grads)
        if not mp.stats(state).skipped:
            expected = {k: 0.75 * expected[k] + 0.25 * np.float64(x) for k, x in mp.masters(params, state).items()}
        assert gap(by_name(mp.averages(params, state)), expected) < 2e-7
    mp.save(path, params, state)
    assert bits(mp.load(path, params, tx.init(params))[:2]) == bits((params, state))


def test_it_starts_from_the_masters_of_a_run_that_kept_none_and_one_that_keeps_none_ignores_it(path):
    plain, tx = (mp.wrap(SGD, precision="bf16", average=decay) for decay in (None, 0.5))
    half = tree(0, dtype=jnp.bfloat16)
    run = quickly(stepper(plain))(half, plain.init(half), tree(1))
    mp.save(path, *run)
    with pytest.warns(UserWarning, match="no averages of 'dense.bias'"):
        params, state, _ = mp.load(path, half, tx.init(half))
    assert gap(by_name(mp.averages(params, state)), dict(mp.masters(*run))) == 0
    mp.save(path, params, state)
    assert bits(mp.load(path, half, plain.init(half))[:2]) == bits(run)
    assert jax.tree.structure(optax.tree_map_params(tx, lambda _, x: x, state, half)) == jax.tree.structure(state)
    with pytest.raises(mpcore.ConfigError, match="keeps no average"):
        mp.averages(*run)
    with pytest.raises(mpcore.ConfigError, match="made with `average`"):
        tx.update(half, run[1], half)
    with pytest.raises(mpcore.ConfigError, match="average: expected a decay"):
        mp.wrap(SGD, precision="bf16", average=1)


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="older compilers fuse less")
@pytest.mark.parametrize("master", ["param", "copy", "split", "stochastic"])
def test_it_needs_no_temporaries(master):
    def temporaries(average):
        tx = mp.wrap(optax.rmsprop(0.1), precision=mpcore.Policy("bf16", master=master), average=average)
        params = [jax.ShapeDtypeStruct((100, 40), "float32" if master == "param" else "bfloat16")] * 4
        step = jax.jit(stepper(tx, scaled=False), donate_argnums=(0, 1), compiler_options=QUICK)
        return (
            step.lower(params, jax.eval_shape(tx.init, params), params).compile().memory_analysis().temp_size_in_bytes
        )

    assert temporaries(0.99) < temporaries(None) + 4000


def test_it_moves_to_pytorch_and_back(path):
    torch = pytest.importorskip("torch")
    import mpcore.torch

    tx, model = mp.wrap(SGD, precision="bf16", average=0.5), torch.nn.ModuleDict({"dense": torch.nn.Linear(4, 3)})
    step, run = quickly(stepper(tx)), (tree(0), tx.init(tree(0)))
    rule = rules.sgd(lr=1e-3, momentum=0.5)
    opt = mpcore.torch.wrap(model, torch.optim.SGD(model.parameters(), 1e-3, 0.5), precision="bf16", average=0.5)
    mp.save(path, *(run := step(*run, tree(1))), rule=rule)
    mpcore.torch.load(path, model, opt)
    opt.scale(sum(x.sum() for x in model.parameters())).backward()
    opt.step()
    mpcore.torch.save(path, model, opt)
    found = mp.averages(*mp.load(path, tree(9), tx.init(tree(9)), rule=rule)[:2])
    assert found["dense"]["kernel"].T.tolist() == opt.averages()["dense.weight"].tolist()
    assert gap(found, mp.averages(*step(*run, jax.tree.map(jnp.ones_like, tree(0))))) < 2e-7


@pytest.mark.parametrize(
    ("master", "plain"),
    [
        ("param", mp.from_rule(rules.sgd(lr=0.5))),
        ("copy", optax.selective_transform(SGD, freeze_mask=[True, False])),
        ("split", SGD),
        ("stochastic", SGD),
    ],
)
def test_a_mask_of_minus_infinity_stays_so(master, plain, path):
    tx = mp.wrap(plain, precision=mpcore.Policy("bf16", master=master), average=0.5)
    params = [jnp.array([0, -np.inf], np.float32 if master == "param" else jnp.bfloat16) for _ in range(2)]
    mp.save(path, *(run := quickly(stepper(tx))(params, tx.init(params), [np.float32([1, 0])] * 2)))
    found = run[0], dict(mp.masters(*run)), mp.averages(*run), mp.load(path, *run)[0]
    assert [float(x[1]) for x in jax.tree.leaves(found)] == [-np.inf] * 8

"""Bad input is named."""

import jax
import jax.numpy as jnp
import optax
import pytest

import mpcore
import mpcore.jax as mp
from mpcore import rules
from tests.on_jax import tree

TX = mp.wrap(optax.adam(0.1), precision="fp16")
OTHER_SHAPE = {"dense": {"kernel": (4, 3), "bias": (1,)}}  # It would broadcast.
OTHER_NAME = {"dense": {"kernel": (4, 3), "offset": (3,)}}


def update(tx=TX, *, grads=None, params=None, made_by=None):
    state = (made_by or tx).init(tree(0))
    return jax.eval_shape(tx.update, grads or tree(1), state, params or tree(0))


def decayed(mask):
    return mp.from_rule(rules.adamw(), decay_mask=mask).init(tree(0))


CASES = {
    r"grads: 'dense.bias': expected shape \(3,\).* found \(1,\)": lambda: update(grads=tree(1, shapes=OTHER_SHAPE)),
    r"params: 'dense.bias': expected shape \(3,\).* found \(1,\)": lambda: update(params=tree(1, shapes=OTHER_SHAPE)),
    "grads: .* Missing: 'dense.bias'. Unexpected: 'dense.offset'": lambda: update(grads=tree(1, shapes=OTHER_NAME)),
    "params: 'dense.bias': expected 32 bits": lambda: update(params=tree(0, dtype="float16")),
    "params: expected the weights, such as 'dense.bias'": lambda: TX.update(tree(1), TX.init(tree(0))),
    "params: expected 'dense.bias'": lambda: mp.from_rule(rules.sgd()).update(tree(1), None),
    "params: 'key': expected a weight": lambda: TX.init({"key": jax.random.key(0)}),
    "state: expected the state of a wrapped.* found \\(ScaleByAdam": lambda: update(made_by=optax.adam(0.1)),
    "state: expected one made for fp16.* for bf16": lambda: update(made_by=mp.wrap(optax.adam(1), precision="bf16")),
    "state: expected one made for master='stochastic'": lambda: mp.wrap(
        optax.adam(1), precision=mpcore.Policy("fp16", master="stochastic")
    ).update(half := tree(0, dtype="float16"), TX.init(half), half),
    "state: .*'0.count'": lambda: update(made_by=mp.wrap(optax.sgd(1), precision="fp16")),
    r"state: '0.mu.dense.bias': expected shape \(3,\).* found \(1,\)": lambda: jax.eval_shape(
        TX.update, tree(1), TX.init(tree(0))._replace(inner=TX.init(tree(0, shapes=OTHER_SHAPE)).inner), tree(0)
    ),
    "state: expected that of 'adam'": lambda: update(mp.from_rule(rules.adam()), made_by=mp.from_rule(rules.lion())),
    "There is one at 'inner_opt_state'": lambda: mp.scale(1.0, optax.MultiSteps(TX, 2).init(tree(0))),
    "tree_map_params: .* is_leaf": lambda: optax.tree_map_params(
        TX, lambda _, spec: spec, TX.init([jnp.ones(1), jnp.ones(1, "float16")]), [jax.P(), jax.P()]
    ),
    "After `pmap`": lambda: mp.stats(jax.tree.map(lambda x: x[None], TX.init(tree(0)))),
    "wrapped already": lambda: mp.wrap(optax.chain(TX), precision="fp16").init(tree(0)),
    "tx: .* Pass from_rule": lambda: mp.wrap(rules.adam(), precision="fp16"),
    "tx: expected an Optax": lambda: mp.wrap(optax.adam, precision="fp16"),
    "accumulate: expected a whole": lambda: mp.wrap(optax.sgd(1), precision="fp16", accumulate=0),
    "clip_norm: expected a positive": lambda: mp.wrap(optax.sgd(1), precision="fp16", clip_norm=-1),
    "axis_name: .*'nowhere'": lambda: update(mp.wrap(optax.sgd(1), precision="fp16", axis_name="nowhere")),
    "function: expected a function": lambda: mp.autocast(tree(0), "bf16"),
    r"loss_fn: .* found float32\[3\]": lambda: mp.value_and_grad(lambda p: p["dense"]["bias"], TX.init(tree(0)))(
        tree(0)
    ),
    r"loss_fn: .* \(loss, aux\), found": lambda: mp.value_and_grad(jnp.sum, TX.init(1.0), has_aux=True)(1.0),
    "precision: expected": lambda: mp.cast(tree(0), jnp.int8),
    "have one name, 'a.b'": lambda: TX.init({"a.b": jnp.ones(1), "a": {"b": jnp.ones(1)}}),
    "decay_mask: 'dense.kernel': expected True or False": lambda: decayed({"dense": {"bias": True}}),
    "decay_mask: 'dense.bias': .* found 'no'": lambda: decayed({"dense": "no"}),
    "decay_mask: expected a rule with": lambda: mp.from_rule(rules.rule()(lambda w, g: w - g)(), decay_mask=True),
    "lr: expected one number": lambda: update(mp.from_rule(rules.sgd(lr=lambda count: jnp.ones(2)))),
    "params: 'z': expected real": lambda: mp.from_rule(rules.adam()).init({"z": jnp.ones(1, jnp.complex64)}),
    "Call it: adam": lambda: mp.from_rule(rules.adam),
}


@pytest.mark.parametrize("message", CASES)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises(mpcore.ConfigError, match=message):
        CASES[message]()

"""What Orbax and Flax saved goes on here, and what is converted for Flax goes on without us."""

import shutil
import warnings
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import torch
from flax import linen, nnx, serialization
from flax.training import train_state

import mpcore.jax as mp
import mpcore.torch
from mpcore import Checkpoint, CheckpointError, Policy, rules
from mpcore.checkpoint.conversion import convert
from mpcore.checkpoint.export import to_flax
from mpcore.checkpoint.foreign.request import Hints
from tests import fuzzing

SCHEDULE = optax.linear_schedule(0.1, 0.01, 9)
MASK = {"a": {"kernel": True, "bias": False}}
TRANSFORMATIONS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.chain(optax.clip(1.0), optax.sgd(SCHEDULE, momentum=0.9)),
    "adamw": optax.adamw(SCHEDULE, mask=MASK),
    "rmsprop": optax.rmsprop(0.1, centered=True, momentum=0.5),
    "adagrad": optax.adagrad(0.1),
    "injected": optax.inject_hyperparams(optax.adam)(SCHEDULE),
    "accumulating": optax.MultiSteps(optax.lion(0.1), 2),
    "masked": optax.masked(optax.adam(0.1), MASK),
    "belief": optax.adabelief(0.1),
    "adadelta": optax.adadelta(0.1),
    "nadam": mp.from_rule(rules.nadam()),
    "rule": mp.from_rule(rules.lamb(lr=0.1)),
    "wrapped": mp.wrap(optax.adam(0.1), precision="fp16", accumulate=2),
}


class TrainState(train_state.TrainState):
    batch_stats: Any = None


def draw(seed, dtype=np.float32):
    values = np.random.default_rng(seed).standard_normal((4, 3)).astype(dtype)
    return {"a": {"kernel": jnp.asarray(values[:3]), "bias": jnp.asarray(values[3])}}


def started(tx, seed=0, dtype=np.float32):
    statistics = {"norm": {"mean": draw(seed + 5)["a"]["bias"]}}
    return TrainState.create(apply_fn=None, params=draw(seed, dtype), tx=tx, batch_stats=statistics)


def trained(state, seeds=(1, 2, 3)):
    for seed in seeds:
        state = state.apply_gradients(grads=jax.tree.map(lambda g, p: g.astype(p.dtype), draw(seed), state.params))
    return state


def assert_equal(one, other):
    np.testing.assert_equal(*(list(map(np.asarray, jax.tree.leaves(tree))) for tree in (one, other)))


def save_orbax(path, tree, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path, tree)


def save_msgpack(path, tree):
    path.write_bytes(serialization.to_bytes(tree))


@pytest.mark.parametrize("save", [save_msgpack, save_orbax])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_train_state_comes_back_leaf_for_leaf(name, save, path):
    tx, dtype = TRANSFORMATIONS[name], np.float16 if name == "wrapped" else np.float32
    save(path, state := trained(started(tx, 0, dtype)))
    new = started(tx, 9, dtype)
    params, opt_state, extra = mp.load(path, new.params, new.opt_state, buffers=new.batch_stats)
    if name == "wrapped":  # The last gradient's norm is only a record.
        opt_state = opt_state._replace(grad_norm=state.opt_state.grad_norm)
    assert_equal(
        (params, opt_state, extra["buffers"], extra["step"]), (state.params, state.opt_state, state.batch_stats, 3)
    )


@pytest.mark.parametrize("options", [{"use_ocdbt": False}, {"use_zarr3": True}])
def test_orbax_s_other_layouts(options, path):
    params = draw(0, jnp.bfloat16)
    save_orbax(path, {"params": params, "name": "run", "epoch": 2}, **options)
    loaded, _, extra = mp.load(path, draw(1, jnp.bfloat16))
    assert_equal(loaded, params)
    assert extra == {"name": "run", "epoch": 2}


def test_a_manager_s_latest_step_of_an_nnx_run(path):
    def build(seed):
        def values(_, shape, dtype):  # JAX's generators take seconds to compile.
            return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)

        rngs = SimpleNamespace(params=lambda: None)
        model = nnx.Sequential(nnx.Linear(3, 3, kernel_init=values, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
        model.layers[1].mean.set_value(values(None, (3,), np.float32))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    model, opt = build(0)
    with ocp.CheckpointManager(path) as manager:
        for step in (9, 10):
            opt.update(model, jax.tree.map(lambda p: p + 1, nnx.state(model, nnx.Param)))
            items = {"model": ocp.args.StandardSave(nnx.state(model)), "opt": ocp.args.StandardSave(nnx.state(opt))}
            manager.save(step, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({"at": step})))
    params, statistics = nnx.state(build(1)[0], nnx.Param, nnx.BatchStat)
    params, state, extra = mp.load(path, params, optax.adam(0.1).init(params), buffers=statistics)
    assert_equal((params, extra["buffers"], state), (*nnx.state(model, nnx.Param, nnx.BatchStat), opt.opt_state))
    assert extra["notes"] == {"at": 10}


def test_parts_under_other_keys_and_in_several_files(tmp_path):
    state = trained(started(optax.adam(0.1)))
    files = {"pair": (state.params, state.opt_state), "w": {"params": state.params}, "o": state.opt_state}
    files["ema"] = {"ema_params": draw(4), "params": state.params, "optim": state.opt_state}
    for name, tree in files.items():
        save_msgpack(tmp_path / name, tree)
    for source in (["pair"], ["w", "o"], ["ema"]):
        loaded = mp.load([tmp_path / name for name in source], draw(9), state.tx.init(draw(9)))
        assert_equal(loaded[:2], (state.params, state.opt_state))


def test_a_replicated_state_is_not_called_damaged(path, tmp_path):
    save_msgpack(path, jax.tree.map(lambda x: np.stack([x, x]), started(optax.adam(0.1))))
    with pytest.raises(CheckpointError, match=r"safetensors': expected one count.*unreplicate"):
        convert(path, tmp_path / "out")


def torch_run(make):
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(3, 3)})
    return model, make(model.parameters())


def torch_steps(model, opt, seeds):
    for seed in seeds:
        for leaf, p in zip(("kernel", "bias"), model.parameters(), strict=True):
            p.grad = torch.tensor(np.asarray(draw(seed)["a"][leaf]).T.copy())
        opt.step()
    return {"a": {"kernel": model.a.weight.detach().numpy().T, "bias": model.a.bias.detach().numpy()}}


PAIRS = {
    "sgd(lr=0.1, momentum=0.9)": (lambda p: torch.optim.SGD(p, 0.1, 0.9), optax.sgd(0.1, 0.9)),
    "adamw(lr=0.1, weight_decay=0.2)": (
        lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.2),
        optax.adamw(0.1, weight_decay=0.2),
    ),
    "rmsprop(lr=0.1, momentum=0.5)": (
        lambda p: torch.optim.RMSprop(p, 0.1, momentum=0.5),
        optax.rmsprop(0.1, 0.99, momentum=0.5),
    ),
    "adagrad(lr=0.1)": (lambda p: torch.optim.Adagrad(p, 0.1), optax.adagrad(0.1, 0, 1e-10)),
    "adam(lr=0.1, weight_decay=0.2)": (
        lambda p: torch.optim.Adam(p, 0.1, weight_decay=0.2),
        optax.chain(optax.add_decayed_weights(0.2), optax.adam(0.1)),
    ),
}


@pytest.mark.parametrize("rule", PAIRS)
def test_a_torch_run_goes_on_in_plain_flax_and_back_in_plain_torch(rule, path, tmp_path):
    model, opt = torch_run(PAIRS[rule][0])
    torch_steps(model, opt, [1, 2])
    mpcore.torch.save(path, model, opt)
    convert(path, tmp_path / "flax", to="flax")
    state = train_state.TrainState.create(apply_fn=None, params=draw(9), tx=PAIRS[rule][1])
    state = trained(serialization.from_bytes(state, (tmp_path / "flax").read_bytes()), [3, 4])
    torch_steps(model, opt, [3, 4])
    save_msgpack(path, state)
    with pytest.raises(CheckpointError, match="--optimizer"):
        convert(path, tmp_path / "torch", to="torch")
    convert(path, tmp_path / "torch", to="torch", hints=Hints(optimizer=rule))
    saved, (other, its) = torch.load(tmp_path / "torch", weights_only=True), torch_run(PAIRS[rule][0])
    other.load_state_dict(saved["model"])
    its.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(torch_steps(other, its, [5]), torch_steps(model, opt, [5]), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("tx", "hint"),
    [(optax.lamb(SCHEDULE), "lamb"), (optax.rmsprop(0.1, centered=True, momentum=0.5), None), (optax.sgd(0.1), None)],
)
def test_a_wrapped_run_is_written_as_the_plain_state(tx, hint, path, tmp_path, monkeypatch):
    state = trained(started(mp.wrap(tx, precision="fp32")))
    mp.save(path, state.params, state.opt_state, buffers=state.batch_stats)
    monkeypatch.setattr(to_flax, "MAX_CHUNK", 16)
    convert(path, tmp_path / "flax", to="flax", hints=Hints(optimizer=hint))
    plain = serialization.from_bytes(started(tx, 9), (tmp_path / "flax").read_bytes())
    assert_equal(plain, state.replace(opt_state=state.opt_state.inner))
    assert_equal(mp.load(tmp_path / "flax", draw(9))[0], state.params)


def test_convert_stacks_layers_for_a_scan_and_takes_them_apart(path, tmp_path):
    mpcore.torch.save(path, model := torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(2)))
    convert(path, tmp_path / "flax", to="flax", rename={"{i}": "scan"})
    stack = serialization.msgpack_restore((tmp_path / "flax").read_bytes())["params"]["scan"]["kernel"]
    assert_equal(list(stack), [layer.weight.detach().T for layer in model])
    convert(tmp_path / "flax", tmp_path / "torch", to="torch", rename={"scan": "{i}"})
    torch.testing.assert_close(torch.load(tmp_path / "torch")["model"], model.state_dict(), rtol=0, atol=0)


def test_linen_s_collections_and_its_sequential_are_no_part_of_a_written_name(path, tmp_path):
    dense, statistics = draw(0)["a"], {"mean": draw(1)["a"]["bias"], "var": jnp.ones(3)}
    params = {"layers_0": dense, "layers_1": {"scale": draw(2)["a"]["bias"], "bias": dense["bias"]}}
    mp.save(path, variables := {"params": params, "batch_stats": {"layers_1": statistics}})
    convert(path, tmp_path / "torch", to="torch")
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    model.load_state_dict(torch.load(tmp_path / "torch")["model"])
    assert_equal([model[0].weight.detach().T, model[1].running_mean], [dense["kernel"], statistics["mean"]])
    for source in (path, tmp_path / "torch"):
        convert(source, tmp_path / "flax", to="flax", overwrite=True)
        assert_equal(serialization.from_bytes(variables, (tmp_path / "flax").read_bytes()), variables)


def test_an_old_torch_file_must_say_which_weights_are_embeddings(path, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(3, 3), torch.nn.Linear(3, 3, bias=False))
    torch.save(model.state_dict(), path)
    with pytest.raises(CheckpointError, match=r"--rename '0\.weight=0\.embedding'"):
        convert(path, tmp_path / "flax", to="flax")
    convert(path, tmp_path / "flax", to="flax", rename={"0.weight": "0.embedding"})
    variables = serialization.msgpack_restore((tmp_path / "flax").read_bytes())
    found = linen.Sequential([linen.Embed(3, 3), linen.Dense(3, use_bias=False)]).apply(variables, jnp.arange(3))
    np.testing.assert_allclose(found, model(torch.arange(3)).detach(), atol=1e-6)


def test_damage_and_odd_structures_raise_only_our_own_error(path, tmp_path):
    state = trained(started(TRANSFORMATIONS["adamw"]))
    data, worked = serialization.to_bytes(state), set()
    trees = fuzzing.variants(serialization.msgpack_restore(data), 100, fuzzing.JUNK[:-1])
    for turn, damaged in enumerate([*fuzzing.mutations(data, 100), *map(serialization.msgpack_serialize, trees)]):
        path.write_bytes(damaged)
        worked.add(fuzzing.use(path, tmp_path / "out", turn))
        with warnings.catch_warnings(action="ignore"), suppress(CheckpointError):
            mp.load(path, state.params, state.opt_state)
    assert worked == {True, False}


@pytest.mark.parametrize("packed", [True, False])
def test_a_damaged_orbax_folder_raises_only_our_own_error(packed, path, tmp_path):
    save_orbax(path, {"params": draw(0)}, use_ocdbt=packed)
    for file in sorted(file for file in path.rglob("*") if file.is_file()):
        data = file.read_bytes()
        for damaged in fuzzing.mutations(data, 6):
            file.write_bytes(damaged)
            fuzzing.use(path, tmp_path / "out", 0)
        file.write_bytes(data)
    convert(path, tmp_path / "whole")
    assert_equal(dict(Checkpoint.read(tmp_path / "whole").weights), draw(0))
    shutil.rmtree(path / "d") if packed else (path / "params.a.bias" / "0").unlink()
    with pytest.raises(CheckpointError, match="damaged"):
        convert(path, tmp_path / "broken")


@pytest.mark.parametrize(("master", "average"), [("copy", True), ("split", False)])
def test_plain_weights_come_from_the_masters_or_the_averages_in_a_flax_file(master, average, tmp_path, path):
    tx = mp.wrap(optax.adam(0.1), precision=Policy("bf16", master=master), average=0.5)
    state = trained(started(tx, dtype=jnp.bfloat16))
    (tmp_path / "state").write_bytes(serialization.to_bytes(state))
    convert(tmp_path / "state", path, to="safetensors", hints=Hints(average=average))
    run = state.params, state.opt_state
    expected = mp.averages(*run)["a"]["kernel"] if average else mp.masters(*run)["a.kernel"]
    np.testing.assert_equal(safetensors.numpy.load_file(path)["a.weight"], np.asarray(expected).T)

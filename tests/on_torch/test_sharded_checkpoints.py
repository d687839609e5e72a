"""Checkpoints of sharded runs: our one file, and torch.distributed.checkpoint."""

import copy
import os
import signal
import weakref
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import mpcore
import mpcore.torch as mp
from mpcore import Policy, rules
from mpcore.torch._base import shards as _shards
from mpcore.torch._base import tensors as _tensors
from tests.contract import fixed
from tests.on_torch.ranks import Net, adamw, assert_equal, batch, everything, in_turn, launch, masters, train, whole
from tests.on_torch.test_sharded import OPTIMIZERS, SCALED, shard, tensor_parallel, uneven_cuts


def new(seed=0, name="adamw", dropout=0.0, precision=SCALED, **options):
    model = Net(seed, dropout)
    model = shard(model) if distributed.is_initialized() else model
    return model, mp.wrap(model, OPTIMIZERS[name](model.parameters()), precision=precision, **options)


def first_half(folder):
    model, opt = new()
    train(model, opt, range(2))
    train(model, opt, range(1), factor=float("inf"))
    with torch.no_grad():
        model(batch(0))  # FSDP2 now shows gathered parameters.
    mp.save(folder / "run", model, opt, extra={"ema": dict(opt.masters())})
    dcp.save(dict(zip("mo", get_state_dict(model, opt), strict=True)), checkpoint_id=folder / "named")
    dcp.save({"m": model, "o": opt}, checkpoint_id=folder / "as-it-is")
    saved = everything(opt)
    train(model, opt, range(2, 4))
    return saved, everything(opt)


def load_named(folder, model, opt, options=None):
    state = dict(zip("mo", get_state_dict(model, opt, options=options), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, opt, model_state_dict=state["m"], optim_state_dict=state["o"], options=options)


def second_half(folder, saved, expected):
    for load in (
        lambda model, opt: assert_equal(mp.load(folder / "run", model, opt)["ema"], saved[0]),
        lambda model, opt: load_named(folder / "named", model, opt),
        lambda model, opt: dcp.load({"m": model, "o": opt}, checkpoint_id=folder / "as-it-is"),
    ):
        model, opt = new(seed=1)
        load(model, opt)
        assert_equal(everything(opt), saved)
        train(model, opt, range(2, 4))
        torch.testing.assert_close(everything(opt), expected, rtol=1e-4, atol=1e-6)


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("halves")
    return folder, *launch(2, first_half, folder)[0]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_run_of_two_ranks_goes_on_in_one_process_and_on_three(halves):
    second_half(*halves)
    launch(3, second_half, *halves)


def small_run(seed=0, *, sharded=True):
    """On two ranks the shards of the first two weights are whole blocks, and those of the third are not."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 1056), torch.nn.Linear(1056, 5), torch.nn.Linear(5, 821))
    model = fully_shard(model, mesh=init_device_mesh("cpu", (2,))) if sharded else model
    return model, adamw(model, Policy("fp32", slots="8bit"), average=0.5)


def steps_on_given_gradients(model, opt, steps):
    for step in steps:
        torch.manual_seed(step)
        for parameter in model.parameters():
            parameter.grad = _tensors.laid_out_as(parameter.detach(), torch.randn(parameter.shape), torch.float32)
        opt.step()
    return masters(opt), {name: whole(average) for name, average in opt.averages().items()}


def small_slots_and_averages(folder):
    model, opt = small_run()
    steps_on_given_gradients(model, opt, range(2))
    mp.save(folder / "small", model, opt)
    dcp.save(dict(zip("mo", get_state_dict(model, opt), strict=True)), checkpoint_id=folder / "small-named")
    dcp.save({"m": model, "o": opt}, checkpoint_id=folder / "small-as-it-is")
    full = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    whole_state = copy.deepcopy(get_state_dict(model, opt, options=StateDictOptions(full_state_dict=True)))
    with opt.as_fp32(average=True):
        (plain := small_run(sharded=False)[0]).load_state_dict({k: whole(x) for k, x in opt.averages().items()})
        assert_equal(model(batch(0)).detach(), plain(batch(0)).detach())
    expected = steps_on_given_gradients(model, opt, range(2, 4))
    for load in (
        lambda model, opt: mp.load(folder / "small", model, opt),
        lambda model, opt: load_named(folder / "small-named", model, opt),
        lambda model, opt: dcp.load({"m": model, "o": opt}, checkpoint_id=folder / "small-as-it-is"),
        lambda *run: set_state_dict(
            *run, model_state_dict=whole_state[0], optim_state_dict=whole_state[1], options=full
        ),
    ):
        load(*(resumed := small_run(seed=1)))
        assert_equal(steps_on_given_gradients(*resumed, range(2, 4)), expected)
    alone = steps_on_given_gradients(*small_run(sharded=False), range(4))
    assert_equal(*([each[f"{layer}.weight"] for each in run for layer in (0, 1)] for run in (expected, alone)))


def test_small_slots_and_averages_shard_and_resume_exactly(tmp_path):
    launch(2, small_slots_and_averages, tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "small")
    assert [stored[f"slots/0/m/{k}.weight"].dtype for k in range(3)] == [torch.uint8, torch.uint8, torch.bfloat16]
    mp.load(tmp_path / "small", *small_run(sharded=False))


def test_the_command_line_reads_it(halves, tmp_path):
    from typer.testing import CliRunner

    from mpcore.cli.commands import app

    model, opt = new(seed=1)
    mp.save(tmp_path / "one", model, opt, extra=mp.load(run := str(halves[0] / "run"), model, opt))
    assert [CliRunner().invoke(app, [command, run]).exit_code for command in ("verify", "inspect")] == [0, 0]
    differences = CliRunner().invoke(app, ["diff", run, str(tmp_path / "one")]).output
    assert differences.count("rng.ranks") == 2
    assert "2 tensors and 0 settings" in differences


def test_jax_goes_on_with_it(halves):
    import jax.numpy as jnp
    import optax

    import mpcore.jax

    weights, slots, _ = halves[1]
    params = {name: jnp.zeros(tuple(weight.shape)) for name, weight in weights.items()}
    tx = mpcore.jax.wrap(optax.adamw(0.01, weight_decay=0.01), precision=SCALED)
    params, state, _ = mpcore.jax.load(halves[0] / "run", params, tx.init(params), rule=rules.adamw(lr=0.01))
    assert (mpcore.jax.stats(state).scale, params["0.weight"].tolist()) == (4, weights["0.weight"].tolist())
    assert optax.tree_utils.tree_get(state, "nu")["0.weight"].tolist() == slots[0]["exp_avg_sq"].tolist()


def exactly(folder):
    rank = distributed.get_rank()
    for name, fused in [("adamw", None), ("lamb", None), ("sgd", False), ("nadam", None)]:
        options = {"name": name, "fused": fused, "dropout": 0.5, "precision": fixed(8)}
        model, opt = new(**options)
        torch.manual_seed(rank)
        train(model, opt, range(2))
        mp.save(folder / name, model, opt)
        train(model, opt, range(2, 4))
        other, fresh = new(seed=1, **options)
        mp.load(folder / name, other, fresh)
        train(other, fresh, range(2, 4))
        assert_equal(everything(fresh), everything(opt))

    opt = adamw(model := Net(), fixed(8))  # From one process with fp16 weights, both ways.
    train(model, opt, range(2), split=False)
    mp.save(folder / f"one-{rank}", model, opt)
    (first, by_file), (second, by_state_dict) = new(1, precision=fixed(8)), new(1, precision=fixed(8))
    mp.load(folder / f"one-{rank}", first, by_file)
    assert_equal(everything(by_file), everything(opt))
    mp.load(folder / f"one-{rank}", second)
    by_state_dict.load_state_dict(opt.state_dict())
    assert_equal(everything(by_state_dict), everything(opt))
    train(second, by_state_dict, range(1))


class Factored(optim.SGD):
    """Its state is not of its parameter's shape."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["columns"] = state.get("columns", 1) + parameter.grad.abs().sum(0, keepdim=True)
            parameter -= 0.1 * parameter.grad / state["columns"]


def factored(folder):
    pairs = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        model = fully_shard(torch.nn.Linear(4, 6))
        pairs.append((model, mp.wrap(model, Factored(model.parameters()), precision="bf16")))
    train(*pairs[0], range(2))
    mp.save(folder / "run", *pairs[0])
    mp.load(folder / "run", *pairs[1])
    for pair in pairs:
        train(*pair, range(2, 4))
    assert_equal(everything(pairs[1][1]), everything(pairs[0][1]))


def on_a_mesh_of_two_dimensions(folder, saved, _):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def check(model):
        mp.load(folder / "run", model, opt := adamw(model, SCALED))
        assert_equal(everything(opt), saved)
        mp.save(folder / "again", model, opt)
        mp.load(folder / "again", other := Net(), fresh := adamw(other, SCALED))
        assert_equal(everything(fresh), saved)

    check(shard(Net(), mesh=mesh))
    with uneven_cuts():
        check(shard(parallelize_module(Net(), mesh["tp"], tensor_parallel()), mesh=mesh["dp"]))


def test_on_a_mesh_of_two_dimensions(halves):
    launch(4, on_a_mesh_of_two_dimensions, *halves)


def one_tensor_at_a_time(folder):
    model, opt = new()
    train(model, opt, range(1))
    gathered, gather = [], _shards.whole

    def watched(tensor):
        assert all(earlier() is None for earlier in gathered)
        gathered.append(weakref.ref((result := gather(tensor).clone()).untyped_storage()))
        return result

    with mock.patch.object(_shards, "whole", watched):
        mp.save(folder / "run", model, opt)
    assert len(gathered) == 3 * 8


def through_torchs_checkpoints(folder):
    def replica(seed, precision, name="adamw", **options):
        opt = mp.wrap(model := Net(seed), OPTIMIZERS[name](model.parameters()), precision=precision, **options)
        return DDP(model), opt

    makers = [
        lambda seed: new(seed, precision=fixed(8)),
        lambda seed: new(seed, "sgd", fused=False),
        lambda seed: replica(seed, fixed(8)),
        lambda seed: replica(seed, Policy("bf16", master="split"), "sgd"),
    ]
    for index, make in enumerate(makers):
        for steps in (0, 2):
            model, opt = make(0)
            train(model, opt, range(steps))
            dcp.save(
                {"m": model.state_dict(), "o": opt.state_dict()}, checkpoint_id=(place := folder / f"{index}-{steps}")
            )
            other, fresh = make(1)
            dcp.load(state := {"m": other.state_dict(), "o": fresh.state_dict()}, checkpoint_id=place)
            other.load_state_dict(state["m"])
            fresh.load_state_dict(state["o"])
            for pair in ((model, opt), (other, fresh)):
                train(*pair, range(2, 4))
            assert_equal(everything(fresh), everything(opt))

        flattened = [StateDictOptions(flatten_optimizer_state_dict=True)] if index < 2 else []
        for options in (None, StateDictOptions(full_state_dict=True), *flattened):
            dcp.save(dict(zip("mo", get_state_dict(model, opt, options=options), strict=True)), checkpoint_id=place)
            load_named(place, *(pair := make(1)), options)
            assert_equal(everything(pair[1]), everything(opt))

    for options in ({}, {"fused": False}, {"name": "lamb"}):  # Asking a fresh optimizer changes nothing in its run.
        asked, left_alone = new(**options), new(**options)
        get_state_dict(*asked)
        for pair in (asked, left_alone):
            train(*pair, range(1))
        assert_equal(everything(asked[1]), everything(left_alone[1]))
    model, opt = new(name="nadam")
    assert (len(get_state_dict(model, opt)[1]["state"]), opt.stats.steps) == (8, 0)


def errors(folder):
    rank, (model, opt) = distributed.get_rank(), new()
    mp.save(folder / "run", model, opt)
    before = (folder / "run").read_bytes()
    train(model, opt, range(1))
    trained = masters(opt)
    for message, call in [
        ("Nothing is pickled", lambda: mp.save(folder / "run", model, opt, extra=object() if rank else 0)),
        ("No such file", lambda: mp.save(folder / "absent" / "run", model, opt)),
        ("expected a path", lambda: mp.save(None if rank else folder / "run", model, opt)),
        ("differ in the path", lambda: mp.save(folder / f"{rank}", model, opt)),
        ("absent", lambda: mp.load(folder / ["run", "absent"][rank], model, opt)),
    ]:
        with pytest.raises(mpcore.CheckpointError, match=message):
            call()
    with mock.patch("os.fsync", side_effect=OSError(28, "No space")), pytest.raises(mpcore.Error, match="No space"):
        mp.save(folder / "run", model, opt)
    opt.state[model[0].weight]["own"] = torch.full((3,), rank)
    with pytest.raises(mpcore.CheckpointError, match="may differ from rank to rank"):
        mp.save(folder / "run", model, opt)
    assert_equal(masters(opt), trained)
    assert (folder / "run").read_bytes() == before


def test_on_two_ranks(tmp_path):
    launch(2, in_turn, [exactly, factored, one_tensor_at_a_time, through_torchs_checkpoints, errors], tmp_path)


def killed(path, victim):
    model, opt = new()
    mp.save(path, model, opt, extra="earlier")
    train(model, opt, range(1))
    calls = iter(range(5, -99, -1))

    def fatal(tensor):
        if distributed.get_rank() == victim and not next(calls):
            os.kill(os.getpid(), signal.SIGKILL)
        return whole(tensor)

    with mock.patch.object(_shards, "whole", fatal), pytest.raises(mpcore.CheckpointError, match="has stopped"):
        mp.save(path, model, opt, extra="later")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_leaves_the_earlier_checkpoint(path, victim):
    launch(2, killed, path, victim, may_die=[victim])
    assert mp.load(path, *new()) == "earlier"


def test_a_state_dict_that_lost_its_state_on_the_way_says_so():
    model = Net()
    opt = mp.wrap(model, optim.Adam(model.parameters()), precision="fp32")
    train(model, opt, range(1))
    with pytest.warns(UserWarning, match="no optimizer state"):
        opt.load_state_dict(opt.state_dict() | {"state": {}})

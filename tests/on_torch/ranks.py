"""Real processes on loopback. Importing torch takes seconds, so one server does that, and each rank is a fork of it."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import torch
from torch import distributed, nn

import mpcore.torch as mp

PATIENCE = 90  # Seconds, after which a rank counts as hung.
_HEAVY = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict", "numba", "pytest"]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([*_HEAVY, "triton.language", "mpcore.torch", "mpcore.kernels.numba_support"])


def launch(size, work, *args, backend="gloo", may_die=(), context=_CONTEXT):
    """What `work(*args)` returns on each of `size` ranks. With no `backend` they form no group."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_rank, args=(folder, k, size, backend, work, args)) for k in range(size)]
        try:
            # Triton's own functions are made interpretable, or not, when the server imports it.
            with mock.patch.dict(os.environ, {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}):
                for rank in ranks:
                    rank.start()
            running = {rank.sentinel: place for place, rank in enumerate(ranks)}
            while running:
                ended = wait(list(running), 4 * PATIENCE)
                assert ended, "a rank hangs"
                for place in map(running.pop, ended):
                    ranks[place].join()
                    assert place in may_die or ranks[place].exitcode == 0, f"rank {place} failed"
        finally:
            for rank in ranks:
                rank.kill()
        return [None if k in may_die else torch.load(f"{folder}/{k}", weights_only=False) for k in range(size)]


def in_turn(checks, *args):
    """Several checks to one launch, since each rank first spends a second on filling DTensor's caches."""
    for check in checks:
        check(*args)


def loaded_by(*modules):
    for module in modules:
        importlib.import_module(module)
    return set(sys.modules)


def _rank(folder, rank, size, backend, work, args):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    os.environ.pop("TRITON_INTERPRET", None)
    faulthandler.enable()
    gc.freeze()  # Or each collection walks, and so copies, all that was imported.
    warnings.filterwarnings("error", module="tests|mpcore")
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=PATIENCE)}
    if backend:
        distributed.init_process_group(backend, init_method=f"file://{folder}/rendezvous", **options)
    try:
        torch.save(work(*args), f"{folder}/{rank}")
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)  # A group may no longer be able to shut down.


class Net(nn.Sequential):
    """Its layers have 5, 6 and 1 rows: on two ranks, shards that are uneven, even and empty."""

    def __init__(self, seed=0, dropout=0.0):
        torch.manual_seed(seed)
        layers = nn.Linear(4, 5), nn.LayerNorm(5), nn.Dropout(dropout), nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1)
        super().__init__(*layers)


def batch(step, rank=0, size=1):
    """A rank's part of the step's twelve rows."""
    return torch.randn(12, 4, generator=torch.Generator().manual_seed(step)).chunk(size)[rank]


def train(model, opt, steps, *, split=True, factor=1.0):
    place = (distributed.get_rank(), distributed.get_world_size()) if split and distributed.is_initialized() else ()
    for step in steps:
        x = batch(step, *place).to(next(model.parameters()).device)
        opt.scale(factor * (model(x) - 1).square().mean()).backward()
        opt.step()
        opt.zero_grad()


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().clone()


def masters(opt):
    return {name: whole(master) for name, master in opt.masters().items()}


def everything(opt):
    """The masters, the optimizer's state and the scaler's."""
    entries = [opt.state.get(parameter, {}) for group in opt.param_groups for parameter in group["params"]]
    slots = [{key: whole(value) for key, value in entry.items() if key != "step"} for entry in entries]
    return masters(opt), slots, (opt.stats.scale, opt.stats.steps, opt.stats.skips)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def adamw(model, precision="bf16", **options):
    return mp.wrap(model, torch.optim.AdamW(model.parameters(), lr=0.01), precision=precision, **options)

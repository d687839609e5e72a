"""Two ranks under each trainer in turn. They are forks of this script, so that the trainers are imported once."""

import multiprocessing
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader

import mpcore
from tests.contract import fixed
from tests.on_torch.ranks import launch
from tests.on_torch.trainers import RUNS, Manual, Task, assert_follows, assert_same, new_accelerator, new_trainer

ROUNDED = mpcore.Policy("bf16", master="copy")


def check_trainer(run, folder):
    reference = run(Task(folder / "fp32", clip=0.5, second_step="absent"))
    for precision, tolerance in ((fixed(1024), 0.003), (ROUNDED, 0.03)):
        task = Task(folder / f"{tolerance}", precision, clip=0.5, second_step="overflows")
        result = run(task)
        assert_follows(result, reference, tolerance)
        assert (result.optimizer.stats.steps, result.optimizer.stats.skips) == (6, 2)
        assert result.optimizer.param_groups[0]["params"][0].element_size() == (2 if precision is ROUNDED else 4)

        task = replace(task, folder=task.folder / "adam", adam=True)
        result = run(task)
        assert_same(run(replace(task, resume=True, seed=5)), result)
        yield result.weights.tolist()

    # A limit of many decimals is not left to the step, and so takes the other way of clipping.
    for kind, clip in (("full", 0.5), ("sharded", 0.5000001)):
        task = Task(folder / kind, fixed(1024), clip=clip, second_step="overflows", sharded=kind)
        result = run(task)
        assert_follows(result, reference, 0.003)
        assert (result.optimizer.stats.steps, result.optimizer.stats.skips) == (6, 2)
        assert result.optimizer.param_groups[0]["params"][0].to_local().shape == (4, 6)
        dtype = torch.bfloat16 if kind == "full" else torch.float32
        task = replace(task, folder=task.folder / "adam", adam=True, dtype=dtype)
        assert_same(run(task), run(replace(task, resume=True, seed=5)))


def check_a_model_that_is_prepared_first(folder):
    task = Task(folder, ROUNDED)
    accelerator = new_accelerator(task)
    model = accelerator.prepare(task.model())
    with pytest.warns(UserWarning, match="one call of prepare"):
        optimizer = accelerator.prepare(task.optimizers(model)[0])
    accelerator.backward(model(torch.ones(1, 6), distributed.get_rank(), 1)["loss"])
    optimizer.step()
    narrow = accelerator.prepare(task.model().bfloat16())
    with pytest.raises(mpcore.ConfigError, match="one call of prepare"):
        accelerator.prepare(task.optimizers(narrow)[0])
    return [parameter.tolist() for parameter in model.parameters()]


def check_different_seeds(folder):
    return RUNS["accelerate"](Task(folder, ROUNDED, seed=distributed.get_rank())).weights.tolist()


def check_manual_optimization_from_different_seeds(folder):
    task = Task(folder, fixed(1024), second_step="overflows", seed=distributed.get_rank())
    trainer = new_trainer(task, strategy="ddp_find_unused_parameters_true")
    trainer.fit(Manual(task), DataLoader(task.data()[task.seed :: 2], 8))
    assert [optimizer.stats.skips for optimizer in trainer.optimizers] == [2, 2]
    return [master.tolist() for optimizer in trainer.optimizers for master in optimizer.masters().values()]


def check_all(folder):
    rank = str(distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # The trainers ask for these, and find a group.
    results = [list(check_trainer(run, folder / name)) for name, run in RUNS.items()]
    results.append(check_a_model_that_is_prepared_first(folder))
    results.append(check_different_seeds(folder / "seeds"))
    results.append(check_manual_optimization_from_different_seeds(folder))
    return results


if __name__ == "__main__":
    first, second = launch(2, check_all, Path(sys.argv[1]), context=multiprocessing.get_context("fork"))
    assert first == second

"""One small task under each trainer, written as its users would, and the checks that hold for them all.

A run has two epochs of four steps, each of two micro-batches. With `precision=None` it is the trainer's own.
"""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import accelerate
import lightning.pytorch as pl
import torch
import transformers
from torch import distributed, nn, optim
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, SequentialSampler

import mpcore.torch.accelerate
import mpcore.torch.lightning
import mpcore.torch.transformers
from mpcore.torch._base.tensors import map_tensors
from tests.contract import INF
from tests.on_torch.ranks import whole

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
BATCH, ACCUMULATE, STEPS = 4, 2, 4


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, labels, weight):
        return {"loss": (weight * (self.layers(x)[:, 0] - labels).square()).mean()}


@dataclass
class Task:
    folder: Path
    precision: object = None
    gpu: bool = False
    flag: str | None = None  # The trainer's own mixed precision.
    clip: float = 0.0
    adam: bool = False
    size: float = 1.0  # Of the loss. SGD's rate makes up for it.
    second_step: str = "clean"  # Or "overflows", on the last rank alone; or "absent".
    dtype: torch.dtype = torch.float32  # What the model comes in.
    seed: int = 0
    fused: bool | None = None
    sharded: str | None = None  # Under FSDP2, with "full" or "sharded" checkpoints.
    resume: bool = False  # From the end of the first epoch of an earlier run in `folder`.

    def model(self):
        return Net(self.seed).to(self.dtype)

    def data(self):
        step, random = BATCH * ACCUMULATE * ranks(), torch.Generator().manual_seed(1)
        xs = torch.randn(STEPS * step, 6, generator=random)
        rows = [{"x": x, "labels": x[:3].sum(), "weight": torch.tensor(self.size)} for x in xs]
        if self.second_step == "overflows":
            rows[step + BATCH * ranks() - 1]["weight"] = torch.tensor(INF)
        return rows[:step] + rows[2 * step :] if self.second_step == "absent" else rows

    def optimizers(self, model):
        parameters = model.parameters()
        optimizer = optim.Adam(parameters, 0.01) if self.adam else optim.SGD(parameters, 0.05 / self.size)
        return optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


@dataclass
class Result:
    model: nn.Module
    optimizer: optim.Optimizer
    log: list = field(default_factory=list)

    @property
    def weights(self):
        masters = self.optimizer.masters() if hasattr(self.optimizer, "masters") else self.model.state_dict()
        return torch.cat([whole(weight).flatten() for weight in masters.values()])

    @property
    def lr(self):
        return self.optimizer.param_groups[0]["lr"]


def ranks():
    return distributed.get_world_size() if distributed.is_initialized() else 1


def forget_accelerators():
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


class Tracker(accelerate.tracking.GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        self.rows = []

    def log(self, values, step=None):
        self.rows.append(values)


def use_fsdp2(accelerator, task):
    """accelerate turns FSDP on for GPUs alone, though all that follows runs on a CPU too."""
    if task.sharded:
        kind = f"{task.sharded.upper()}_STATE_DICT"
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
        accelerate.PartialState().distributed_type = accelerator.state.distributed_type = (
            accelerate.DistributedType.FSDP
        )
        accelerator.state.fsdp_plugin = plugin


def new_accelerator(task, **options):
    forget_accelerators()
    accelerator = accelerate.Accelerator(cpu=not task.gpu, mixed_precision=task.flag, **options)
    use_fsdp2(accelerator, task)
    if task.precision:
        mpcore.torch.accelerate.wrap(accelerator, precision=task.precision, fused=task.fused)
    return accelerator


def under_accelerate(task):
    tracker, model = Tracker(), task.model()
    accelerator = new_accelerator(task, gradient_accumulation_steps=ACCUMULATE, log_with=tracker)
    accelerator.init_trackers("test")
    parallel, optimizer, scheduler, loader = accelerator.prepare(
        model, *task.optimizers(model), DataLoader(task.data(), BATCH)
    )
    if task.resume:
        accelerator.load_state(task.folder)
    for epoch in range(task.resume, 2):
        for batch in loader:
            with accelerator.accumulate(parallel):
                accelerator.backward(parallel(**batch)["loss"])
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(parallel.parameters(), task.clip or INF)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                accelerator.log({"grad_norm": norm.item()})
        if epoch == 0:
            accelerator.save_state(task.folder)
    accelerator.wait_for_everyone()
    return Result(model, optimizer.optimizer, tracker.rows)


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, dataset=None):
        return SequentialSampler(self.train_dataset)


def arguments(task, **options):
    forget_accelerators()
    usual = {
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATE,
        "num_train_epochs": 2,
        "max_grad_norm": task.clip,
        "logging_steps": 1,
        "save_strategy": "epoch",
        "use_cpu": not task.gpu,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    flag = {task.flag: True} if task.flag else {}
    return transformers.TrainingArguments(str(task.folder), **usual | flag | options)


def under_transformers(task):
    model = task.model()
    trainer = InOrder(model, arguments(task), train_dataset=task.data(), optimizers=task.optimizers(model))
    use_fsdp2(trainer.accelerator, task)
    trainer.is_fsdp_enabled = bool(task.sharded)
    if task.precision:
        mpcore.torch.transformers.wrap(trainer, precision=task.precision, fused=task.fused)
    trainer.train(str(task.folder / f"checkpoint-{STEPS}") if task.resume else None)
    trainer.accelerator.wait_for_everyone()
    return Result(model, trainer.optimizer.optimizer, [row for row in trainer.state.log_history if "loss" in row])


class Module(pl.LightningModule):
    def __init__(self, task):
        super().__init__()
        self.task, self.net = task, task.model()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        optimizer, scheduler = self.task.optimizers(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Sharded(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class Manual(Module):
    """Two optimizers that take turns, with a loss outside any module."""

    def __init__(self, task):
        super().__init__(task)
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(self.net.layers(batch["x"])[:, 0], batch["labels"])
                self.manual_backward(loss * batch["weight"].max())
                self.clip_gradients(optimizer, 0.5, "norm" if optimizer is self.optimizers()[0] else "value")
                optimizer.step()
                if self.task.precision and ranks() == 1:
                    assert optimizer.stats.skipped == (batch["weight"].max() == INF)

    def configure_optimizers(self):
        return [Probe(part.parameters(), 0.05) for part in (self.net.layers[:2], self.net.layers[2:])]


class Probe(optim.SGD):
    def step(self, closure=None):
        assert not torch.is_autocast_enabled(self.param_groups[0]["params"][0].device.type)
        return super().step(closure)


class Logger(pl.loggers.Logger):
    name, version = "list", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def log_hyperparams(self, params):
        pass


def new_trainer(task, **options):
    usual = {
        "accelerator": "gpu" if task.gpu else "cpu",
        "devices": ranks(),
        "strategy": "ddp" if ranks() > 1 else "auto",
        "precision": {"fp16": "16-mixed", "bf16": "bf16-mixed"}.get(task.flag),
        "max_epochs": 2,
        "logger": Logger(),
        "log_every_n_steps": 1,
        "use_distributed_sampler": False,
        "default_root_dir": task.folder,
        "enable_checkpointing": "callbacks" in options,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if task.sharded:
        usual["strategy"] = pl.strategies.ModelParallelStrategy(ranks(), 1, task.sharded == "sharded")
    trainer = pl.Trainer(**usual | options)
    if task.precision:
        mpcore.torch.lightning.wrap(trainer, precision=task.precision, fused=task.fused)
    return trainer


def under_lightning(task):
    saver = pl.callbacks.ModelCheckpoint(task.folder, "{epoch}", save_top_k=-1)
    trainer = new_trainer(task, accumulate_grad_batches=ACCUMULATE, gradient_clip_val=task.clip, callbacks=[saver])
    module, rows = (Sharded if task.sharded else Module)(task), task.data()[trainer.global_rank :: ranks()]
    trainer.fit(module, DataLoader(rows, BATCH), ckpt_path=task.folder / "epoch=0.ckpt" if task.resume else None)
    return Result(module, trainer.optimizers[0], trainer.logger.rows)


RUNS = {"accelerate": under_accelerate, "transformers": under_transformers, "lightning": under_lightning}


def assert_follows(result, reference, tolerance):
    """The whole run moved the weights as the reference did."""
    start = Result(Net(), None).weights
    assert (result.weights - reference.weights).norm() < tolerance * (reference.weights - start).norm()
    assert result.lr == reference.lr


def assert_same(result, reference):
    assert torch.equal(result.weights, reference.weights)
    assert (result.lr, result.optimizer.stats) == (reference.lr, reference.optimizer.stats)
    found, expected = (map_tensors(whole, each.optimizer.state_dict()["state"]) for each in (result, reference))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

"""accelerate, the Hugging Face Trainer and Lightning, each against its own fp32 run."""

import copy
import gc
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import accelerate
import lightning.pytorch as pl
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn, optim
from torch.utils.data import DataLoader

import mpcore
import mpcore.torch as mp
from tests.contract import INF, fixed
from tests.on_torch import ranks, trainers
from tests.on_torch.trainers import BATCH, Module, Task, assert_follows, assert_same, new_accelerator, new_trainer

ROOT = Path(__file__).parents[2]
PRECISIONS = pytest.mark.parametrize(
    "precision",
    [fixed(1024, growth_interval=3), fixed(1024, master="copy", growth_interval=3), "bf16"],
    ids=["fp16", "copy", "bf16"],
)
ROUNDED = fixed(1024, master="copy")
pytestmark = pytest.mark.filterwarnings(r"ignore:::lightning\..*")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """The trainers collect garbage several times a run, which would walk all that the suite has imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def task(request, tmp_path):
    with mock.patch.dict(os.environ):  # The trainers leave their settings there.
        yield Task(tmp_path, fixed(1024), gpu=request.config.getoption("gpu"))
    trainers.forget_accelerators()


@pytest.fixture(params=trainers.RUNS)
def run(request):
    return trainers.RUNS[request.param]


def in_fp32(task, **changes):
    return replace(task, folder=task.folder / "fp32", precision=None, flag=None, **changes)


@PRECISIONS
@pytest.mark.parametrize("options", [{}, {"clip": 0.5}, {"clip": 1 / 3, "fused": False}], ids=str)
def test_a_run_with_skips_is_the_fp32_run_without_those_steps(run, task, precision, options):
    task = replace(task, precision=precision, second_step="overflows", **options)
    result, reference = run(task), run(in_fp32(task, second_step="absent"))
    assert_follows(result, reference, 0.03 if precision == "bf16" else 0.003)
    assert result.optimizer.stats.path.startswith("generic" if "fused" in options else ("numba", "triton"))
    size = 2 if getattr(precision, "master", None) == "copy" else 4
    assert [parameter.element_size() for parameter in result.model.parameters()] == [size, size, 4, 4, size, size]
    assert [row["skipped_steps"] for row in result.log] == [0, 1, 1, 1, 1, 2, 2, 2]
    scales = [1] * 8 if precision == "bf16" else [1024, 512, 512, 512, 1024, 512, 512, 512]
    assert [row["loss_scale"] for row in result.log] == scales
    if reference.log:  # Lightning logs no norm.
        assert result.log[2]["grad_norm"] == pytest.approx(reference.log[1]["grad_norm"], rel=0.03)


@pytest.mark.parametrize(("size", "clip"), [(1e-8, 5e-9), (1e-3, 5e-4)])
def test_small_gradients_survive_clipping(run, task, size, clip):
    task = replace(task, precision=fixed(min(2**24, 1024 / size)), size=size, clip=clip, fused=size < 1e-4)
    assert_follows(run(task), run(in_fp32(task)), 0.003)


@PRECISIONS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_trainers_own_resume_is_exact(run, task, precision, dtype):
    task = replace(task, precision=precision, dtype=dtype, adam=True, clip=0.5, second_step="overflows")
    whole = run(task)
    assert_same(run(replace(task, resume=True, seed=5)), whole)


def test_a_run_of_the_trainers_own_goes_on_under_mpcore(run, task):
    own = run(replace(task, precision=None, adam=True))
    assert_follows(run(replace(task, adam=True, resume=True, seed=5)), own, 0.003)


@pytest.mark.filterwarnings("ignore:The trainer was set to bf16")  # On a CPU, Lightning turns fp16 into that.
@pytest.mark.parametrize("flag", ["fp16", "bf16"])
def test_the_trainers_own_flag_changes_nothing(run, task, flag):
    task = replace(task, precision=fixed(1024, flag), clip=0.5)
    assert_same(run(replace(task, flag=flag, folder=task.folder / "flag")), run(task))


def test_a_flag_for_another_precision_is_overruled_aloud(run, task):
    with pytest.warns(UserWarning, match="set to bf16, and will run in fp16"):
        result = run(replace(task, flag="bf16", folder=task.folder / "flag"))
    assert_same(result, run(task))


def test_two_ranks_skip_together_and_restart_exactly(tmp_path):
    command = [sys.executable, "-m", "tests.on_torch.trainers_rank", str(tmp_path)]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}, check=True)


def test_importing_the_modules_imports_no_trainer():
    (loaded,) = ranks.launch(1, ranks.loaded_by, *(f"mpcore.torch.{name}" for name in trainers.RUNS))
    assert loaded.isdisjoint({"accelerate", "transformers", "lightning", "pytorch_lightning"})


@pytest.mark.parametrize("module", trainers.RUNS)
def test_what_is_no_trainer_is_refused(module):
    with pytest.raises(mpcore.ConfigError, match="expected"):
        getattr(mp, module).wrap(nn.Linear(1, 1), precision="bf16")


# accelerate


class Dot(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def forward(self, *gradient):
        return (self.weight * torch.tensor(gradient, device=self.weight.device)).sum()


def gradients_of(accelerator):
    return accelerator._optimizers[0].optimizer.gradients()


def prepared_dots(task, count):
    accelerator, models = new_accelerator(task), [Dot() for _ in range(count)]
    prepared = accelerator.prepare(*models, *(optim.SGD(model.parameters(), 1) for model in models))
    return accelerator, *prepared


@pytest.mark.parametrize(
    ("clip", "update"),
    [
        (lambda a, model: a.clip_grad_norm_(model.parameters(), 1), [0.6, 0.8]),
        (lambda a, model: a.clip_grad_norm_(model.weight, 2, "inf"), [1.5, 2]),
        (lambda a, model: a.clip_grad_value_(model.parameters(), 3.5), [3, 3.5]),
        (lambda a, model: (a.clip_grad_norm_(model.weight, 1), a.clip_grad_value_(model.weight, 0.7)), [0.6, 0.7]),
        (lambda a, model: (a.clip_grad_norm_(model.weight, 1), a.backward(model(1.0, 1.0))), [1.6, 1.8]),
        (
            lambda a, model: (a.clip_grad_norm_(model.weight, 1), gradients_of(a)["weight"].add_(1)),
            [1.6, 1.8],
        ),
    ],
)
def test_each_clip_sees_unscaled_gradients_and_holds_for_one_step(task, clip, update):
    accelerator, model, optimizer = prepared_dots(task, 1)
    accelerator.backward(model(3.0, 4.0))
    clip(accelerator, model)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.backward(model(3.0, 4.0))
    optimizer.step()
    assert (-model.weight).tolist() == pytest.approx([update[0] + 3, update[1] + 4], rel=1e-3)


def test_two_optimizers_share_one_scale_and_skip_on_their_own(task):
    accelerator, a, b, for_a, for_b = prepared_dots(replace(task, precision=fixed(1024, growth_interval=2)), 2)
    schedulers = accelerator.prepare(*(optim.lr_scheduler.ConstantLR(each, 1.0) for each in (for_a, for_b)))
    scales = []
    for gradient in (INF, 1.0, 1.0, 1.0):
        accelerator.backward(a(gradient, 1.0) + b(1.0, 2.0))
        for optimizer, scheduler in zip((for_a, for_b), schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        scales.append(for_a.optimizer.stats.scale)
    assert (a.weight.tolist(), b.weight.tolist()) == ([-3, -3], [-4, -8])
    assert scales == [512, 512, 1024, 1024]
    assert [scheduler.state_dict()["last_epoch"] for scheduler in schedulers] == [3, 4]


@pytest.mark.parametrize("limit", [None, 1.5])
def test_an_optimizer_that_is_accumulating_follows_a_change_of_scale(task, limit):
    accelerator, a, b, for_a, for_b = prepared_dots(task, 2)
    for gradient in (INF, 1.0):
        accelerator.backward(a(gradient, 1.0) + b(1.0, 2.0))
        if limit and gradient == INF:
            accelerator.clip_grad_value_(b.parameters(), limit)
        for_a.step()
        for_a.zero_grad()
    for_b.step()
    assert b.weight.tolist() == [-2, -3.5 if limit else -4]


def test_one_clip_over_two_optimizers(task):
    accelerator, a, b, *optimizers = prepared_dots(task, 2)
    for gradient in (3.0, INF):
        accelerator.backward(a(gradient, 0.0) + b(0.0, 4.0))
        accelerator.clip_grad_norm_([a.weight, b.weight], 1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert [*a.weight.tolist(), *b.weight.tolist()] == pytest.approx([-0.6, 0, 0, -0.8], rel=1e-3)
    assert all(optimizer.step_was_skipped for optimizer in optimizers)


@pytest.mark.usefixtures("none_is_small")
def test_models_and_optimizers_may_be_prepared_in_any_grouping(task):
    task = replace(task, precision=ROUNDED)
    accelerator, a, b = new_accelerator(task), Dot(), Dot()
    alone = nn.Parameter(torch.zeros((), device=accelerator.device))
    a, b, teacher = accelerator.prepare(a, b, nn.Linear(2, 2))
    optimizers = [accelerator.prepare_optimizer(optim.SGD([a.weight, b.weight], 1))]
    optimizers.append(accelerator.prepare(optim.SGD([alone], 1)))
    accelerator.backward(a(1.0, 2.0) + b(3.0, 4.0) + 5 * alone)
    for optimizer in optimizers:
        optimizer.step()
    assert (a.weight.tolist(), b.weight.tolist(), alone.item()) == ([-1, -2], [-3, -4], -5)
    assert (b.weight.dtype, alone.dtype, teacher.weight.dtype) == (torch.float16, torch.float32, torch.float32)
    x = torch.ones(2, 2, device=accelerator.device)
    assert torch.equal(teacher(x), teacher(x).half().float())
    with accelerator.autocast():
        assert (x @ x).dtype is torch.float16


def test_an_optimizer_that_is_already_wrapped_keeps_its_clip(task):
    accelerator, model, other = new_accelerator(task), Dot(), Dot()
    optimizer = mp.wrap(model, optim.SGD(model.parameters(), 1), precision=task.precision, clip_norm=1)
    model, optimizer = accelerator.prepare(model, optimizer)
    accelerator.backward(model(3.0, 4.0))
    assert accelerator.clip_grad_norm_(model.parameters(), 2) == 5
    optimizer.step()
    assert model.weight.tolist() == pytest.approx([-0.6, -0.8], rel=1e-3)
    with pytest.raises(mpcore.ConfigError, match="same precision"):
        accelerator.prepare(other, mp.wrap(other, optim.SGD(other.parameters()), precision="bf16"))


@pytest.mark.usefixtures("none_is_small")
def test_what_would_go_wrong_in_silence_is_refused(task):
    prepared_dots(task, 1)[0].unscale_gradients()
    accelerator, model, _ = prepared_dots(replace(task, precision=ROUNDED), 1)
    with pytest.raises(mpcore.ConfigError, match="stays scaled"):
        accelerator.unscale_gradients()
    with pytest.raises(mpcore.ConfigError, match="already prepared"):
        mp.accelerate.wrap(accelerator, precision="bf16")
    with pytest.raises(mpcore.ConfigError, match="inside the backward pass"):
        accelerator.prepare(type("Lomo", (optim.SGD,), {})(model.parameters()))


@pytest.mark.parametrize(("kind", "name"), [("DEEPSPEED", "DeepSpeed"), ("FSDP", "FSDP1")])
def test_other_engines_are_refused_by_name(task, kind, name):
    trainer = transformers.Trainer(task.model(), trainers.arguments(task))
    trainer.accelerator.state.distributed_type = accelerate.DistributedType[kind]
    trainer.accelerator.state.fsdp_plugin = mock.Mock(fsdp_version=1)
    lightning = new_trainer(replace(task, precision=None))
    strategy = pl.strategies.FSDPStrategy if kind == "FSDP" else pl.strategies.DeepSpeedStrategy
    lightning._accelerator_connector.strategy = object.__new__(strategy)  # Neither can be built on a bare CPU.
    lightning.strategy._precision_plugin = None
    for module, given in ((mp.transformers, trainer), (mp.accelerate, trainer.accelerator), (mp.lightning, lightning)):
        before = type(given)
        with pytest.raises(mpcore.ConfigError, match=name):
            module.wrap(given, precision="bf16")
        assert type(given) is before


# The Hugging Face Trainer


def gpt2_trainer(task, **options):
    def model_init():
        config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
        return transformers.GPT2LMHeadModel(config)

    ids = torch.randint(32, (48, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in ids]
    options |= {"max_grad_norm": 1.0, "learning_rate": 0.01, "warmup_steps": 2, "save_strategy": "steps"}
    options |= {"save_steps": 4, "eval_strategy": "steps", "eval_steps": 4}
    trainer = transformers.Trainer(
        model_init=model_init, args=trainers.arguments(task, **options), train_dataset=rows, eval_dataset=rows[:8]
    )
    return mp.transformers.wrap(trainer, precision=task.precision) if task.precision else trainer


@PRECISIONS
def test_gpt2_with_dropout_and_the_default_optimizer_resumes_within_an_epoch(task, precision):
    task = replace(task, precision=precision)
    (own := gpt2_trainer(in_fp32(task))).train()
    expected = own.evaluate()["eval_loss"]
    (whole := gpt2_trainer(task)).train()
    # CUDA's dropout draws other masks in 16 bits.
    assert whole.evaluate()["eval_loss"] == pytest.approx(
        expected, abs=0.05 if whole.model.device.type == "cuda" else 0.01
    )
    assert whole.optimizer.optimizer.stats.path in ("numba", "triton")
    torch.save({"scale": 2.0}, task.folder / "checkpoint-4" / "scaler.pt")  # As a GradScaler's run leaves it.
    (resumed := gpt2_trainer(task)).train(str(task.folder / "checkpoint-4"))
    assert_same(*(trainers.Result(each.model, each.optimizer.optimizer) for each in (resumed, whole)))


@pytest.mark.parametrize("master", ["param", "split"])
def test_the_best_model_is_loaded_saved_and_trained_on(task, master):
    task = replace(task, precision=mpcore.Policy("bf16", master=master))
    trainer = gpt2_trainer(task, load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    trainer.create_accelerator_and_postprocess()  # As a hyperparameter search does.
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-4")
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    assert trainer.predict(trainer.eval_dataset).predictions.dtype == "float32"
    trainer.save_model(task.folder / "final")
    for folder in ("final", "checkpoint-4"):
        saved = transformers.GPT2LMHeadModel.from_pretrained(task.folder / folder).state_dict()
        assert all(torch.equal(saved[name], x.cpu()) for name, x in trainer.optimizer.optimizer.masters().items())
        assert all((x != x.bfloat16()).any() for x in saved.values() if x.ndim > 1)
    trainer.model_init = None
    trainer.train()
    assert trainer.optimizer.optimizer.stats.steps == 24


@pytest.mark.parametrize("master", ["copy", "split"])
def test_accelerate_and_lightning_keep_an_average_and_export_the_masters(task, master):
    options = {"precision": mpcore.Policy("bf16", master=master), "average": 0.5}
    accelerator = mp.accelerate.wrap(trainers.new_accelerator(replace(task, precision=None)), **options)
    model, opt = accelerator.prepare(net := task.model(), task.optimizers(net)[0])
    accelerator.backward(model(**{key: x[None].to(accelerator.device) for key, x in task.data()[0].items()})["loss"])
    opt.step()
    accelerator.save_model(model, task.folder)
    exports = [(opt.optimizer, safetensors.torch.load_file(task.folder / "model.safetensors"))]

    trainer = pl.Trainer(accelerator="cpu", max_steps=2, barebones=True)
    mp.lightning.wrap(trainer, **options).fit(Module(task), DataLoader(task.data(), 4))
    trainer.save_checkpoint(task.folder / "weights.ckpt", weights_only=True)
    exports.append((trainer.optimizers[0], torch.load(task.folder / "weights.ckpt")["state_dict"]))
    for mixed, saved in exports:
        assert all(torch.equal(saved[name], x.cpu()) for name, x in mixed.masters().items())
        assert not any(torch.equal(saved[name], x.cpu()) for name, x in mixed.averages().items())


def test_a_model_that_the_trainer_does_not_prepare_is_wrapped_too(task):
    task = replace(task, precision=ROUNDED)
    model = task.model()
    trainer = trainers.InOrder(
        model, trainers.arguments(task), train_dataset=task.data(), optimizers=task.optimizers(model)
    )
    trainer.model_wrapped = nn.DataParallel(model)
    mp.transformers.wrap(trainer, precision=task.precision).train()
    assert model.layers[0].weight.dtype is torch.float16
    assert_same(trainers.Result(model, trainer.optimizer.optimizer), trainers.under_transformers(task))


# Lightning


def fitted(task, module_class, **options):
    trainer, module = new_trainer(task, **options), module_class(task)
    trainer.fit(module, DataLoader(task.data(), 2 * BATCH))
    return trainer, module


def test_manual_optimization_with_two_optimizers(task):
    trainer, module = fitted(replace(task, second_step="overflows"), trainers.Manual)
    _, reference = fitted(in_fp32(task, second_step="absent"), trainers.Manual)
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), rtol=0, atol=2e-3, check_dtype=False)
    assert [optimizer.stats.skips for optimizer in trainer.optimizers] == [2, 2]
    assert trainer.logger.rows[-1]["skipped_steps"] == 4


def test_a_schedule_by_epochs_does_not_wait_and_values_are_clipped(task):
    class ByEpochs(Module):
        def configure_optimizers(self):
            return dict(zip(("optimizer", "lr_scheduler"), self.task.optimizers(self), strict=True))

    options = {"limit_train_batches": 2, "gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    trainer, module = fitted(replace(task, second_step="overflows"), ByEpochs, **options)
    own, reference = fitted(in_fp32(task), ByEpochs, **options | {"limit_train_batches": 1})
    assert_follows(trainers.Result(module, *trainer.optimizers), trainers.Result(reference, *own.optimizers), 0.003)


def test_lbfgs_under_lightning(task):
    class Searches(Module):
        def configure_optimizers(self):
            return optim.LBFGS(self.parameters(), 0.1, max_iter=2)

    trainer, module = fitted(task, Searches, max_epochs=1, limit_train_batches=1)
    own, reference = fitted(in_fp32(task), Searches, max_epochs=1, limit_train_batches=1)
    assert_follows(trainers.Result(module, *trainer.optimizers), trainers.Result(reference, *own.optimizers), 0.05)


def test_validation_works_before_and_after_fitting_with_a_copied_trainer(task):
    class Validates(Module):
        def validation_step(self, batch):
            assert self.net.layers(batch["x"]).dtype is torch.float16
            self.log("loss", self.training_step(batch))

    trainer = pickle.loads(pickle.dumps(copy.deepcopy(new_trainer(task))))  # As a spawned process gets it.
    module, loader = Validates(task), DataLoader(task.data(), BATCH)
    (before,) = trainer.validate(module, loader, verbose=False)
    assert module.net.layers[0].weight.dtype is torch.float32
    trainer.fit(module, loader, loader)
    (after,) = trainer.validate(module, loader, verbose=False)
    assert after["loss"] < before["loss"] / 2
    assert trainer.optimizers[0].stats.steps == 16

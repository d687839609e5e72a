"""What PyTorch, apex and the trainers saved goes on here, and what is converted for torch goes on without us."""

import argparse
import collections
import copy
import json
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn, optim

import mpcore
import mpcore.torch as mp
from mpcore import Checkpoint, CheckpointError, rules
from mpcore.checkpoint import sources
from mpcore.checkpoint.conversion import convert
from mpcore.checkpoint.foreign.request import Hints
from tests import fuzzing

APEX = Path(__file__).parents[1] / "data" / "apex"
OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
    "plain sgd": lambda p: optim.SGD(p, 0.1),
    "adam": lambda p: optim.Adam(p, 0.01, amsgrad=True, weight_decay=0.1),
    "adamw": lambda p: optim.AdamW(p, 0.01),
    "rmsprop": lambda p: optim.RMSprop(p, centered=True, momentum=0.5),
    "adagrad": lambda p: optim.Adagrad(p, lr_decay=0.1),
    "nadam": optim.NAdam,
    "adamax": optim.Adamax,
    "adafactor": optim.Adafactor,
}


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def grouped(model):
    """As BERT's scripts have it: in another order than the model's."""
    every = list(model.parameters())
    return [
        {"params": [p for p in every if p.ndim > 1]},
        {"params": [p for p in every if p.ndim < 2], "weight_decay": 0},
    ]


def train(model, opt, seeds=range(3)):
    for seed in seeds:
        draw = torch.Generator().manual_seed(seed)
        for p in model.parameters():
            p.grad = (torch.randn(p.shape, generator=draw) * 1e-3).to(p.dtype) if p.requires_grad else None
        if hasattr(opt, "scale"):
            opt.scale(torch.zeros(()))  # So what was assigned counts as scaled.
        opt.step()
    return model, opt


def run(make=optim.AdamW, seed=0, groups=grouped):
    return (model := net(seed)), make(groups(model))


def assert_go_on_alike(one, other):
    torch.testing.assert_close(*(train(*each, [7, 8])[0].state_dict() for each in (one, other)), rtol=0, atol=1e-7)


def assert_moments(path, model, opt):
    slots = Checkpoint.read(path).slots
    for name, p in model.named_parameters():
        np.testing.assert_array_equal(slots[name]["m"], opt.state[p]["exp_avg"])


def under_o2(model, opt):
    """What BERT's script saves under apex O2."""
    masters = [p.detach() for group in opt.param_groups for p in group["params"]]
    weights = {name: x.half().float() if x.ndim > 1 else x.clone() for name, x in model.state_dict().items()}
    return {"model": weights, "optimizer": opt.state_dict(), "master params": masters}


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize(("name", "error"), [("o2_adam_with_masters.pt", 1e-7), ("o2_adam.pt", 1.3e-4)])
def test_apex_s_run_continues_to_its_recorded_weights(name, error, converted, path):
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    opt, recorded = (
        mp.wrap(model, optim.Adam(model.parameters(), lr=9), precision=mpcore.Policy("fp16", master="copy")),
        np.load(APEX / "o2_adam_next5.npz"),
    )
    if converted:
        convert(APEX / name, path, hints=Hints(usual_order=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mp.load(path if converted else APEX / name, model, opt)
    assert ["no fp32 masters" in str(x.message) for x in caught] == [True] * (name == "o2_adam.pt" and not converted)
    for step in range(5):
        for key, p in model.named_parameters():
            p.grad = torch.tensor(recorded[f"grad/{key}"][step] * opt.stats.scale).half()
        opt.step()
    for key, master in opt.masters().items():  # Without masters, the weights start half an fp16 step away.
        np.testing.assert_allclose(master, recorded[f"weight/{key}"], rtol=0, atol=error)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_plain_run_goes_on_directly_and_through_both_conversions(name, zipped, path, tmp_path):
    model, opt = train(*run(OPTIMIZERS[name]))
    weights = {f"module._orig_mod.{key}": x for key, x in model.state_dict().items()}
    torch.save(
        {"state_dict": weights, "opt_dict": opt.state_dict(), "epoch": 2}, path, _use_new_zipfile_serialization=zipped
    )
    order = tuple(key for rank in (2, 1) for key, p in model.named_parameters() if p.ndim == rank)
    convert(path, tmp_path / "ours", hints=Hints(order=order))
    convert(tmp_path / "ours", tmp_path / "back", to="torch")
    for source in (path, tmp_path / "ours"):
        other = run(OPTIMIZERS[name], 1)
        assert mp.load(source, *other) == {"epoch": 2}
        assert_go_on_alike(copy.deepcopy((model, opt)), other)
    back, other = torch.load(tmp_path / "back", weights_only=True), run(OPTIMIZERS[name], 1)
    other[0].load_state_dict(back["model"])
    other[1].load_state_dict(back["optimizer"])
    assert_go_on_alike((model, opt), other)


def test_a_rule_in_fp16_is_written_for_plain_torch(path, tmp_path):
    model = net()
    opt = mp.wrap(model, mp.from_rule(rules.adamw(lr=0.01), model.parameters()), precision="fp16")
    extra = {"counts": collections.Counter([3]), "raw": b"\xff", "tags": {"a"}, "big": -(2**70)}
    mp.save(path, *train(model, opt), extra=extra)
    convert(path, tmp_path / "plain", to="torch")
    saved, (plain, its) = torch.load(tmp_path / "plain", weights_only=True), run(groups=nn.Module.parameters)
    plain.load_state_dict(saved["model"])
    its.load_state_dict(saved["optimizer"])
    torch.amp.GradScaler("cpu").load_state_dict(saved["scaler"])
    assert {key: saved[key] for key in extra} == extra
    opt.scale(torch.zeros(()))  # So what is assigned counts as scaled.
    for (_, p), q in zip(model.named_parameters(), plain.parameters(), strict=True):
        p.grad, q.grad = torch.full_like(p, 64), torch.full_like(q, 64 / opt.stats.scale)
    opt.step(), its.step()
    torch.testing.assert_close(dict(opt.masters()), dict(plain.named_parameters()), rtol=0, atol=1e-6)


def test_masters_name_state_in_any_order_and_outrank_the_live_one(path, tmp_path):
    model, opt = train(*run(groups=lambda model: list(model.parameters())[::-1]))
    torch.save(under_o2(model, opt), path)
    convert(path, tmp_path / "out")
    assert_moments(tmp_path / "out", model, opt)
    with pytest.warns(UserWarning, match="no loss scale"):
        mp.load(path, *(other := run(seed=1, groups=nn.Module.parameters)))
    assert_go_on_alike((model, opt), other)


def test_tied_frozen_and_equal_parameters_under_o2(path, tmp_path):
    def build():
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
        model[5].weight = model[0].weight
        for layer in model[1:3]:
            nn.init.zeros_(layer.bias).requires_grad_(False)
        return model, optim.AdamW(grouped(model))

    torch.save(under_o2(*(one := train(*build()))), path)
    convert(path, tmp_path / "out")
    mp.load(tmp_path / "out", *(other := build()))
    assert_go_on_alike(one, other)


def test_the_live_optimizer_must_fit(path):
    model, opt = train(*run())
    torch.save({"model": model.state_dict(), "optimizer": opt.state_dict()}, path)
    with pytest.raises(CheckpointError, match="no names"):
        mp.load(path, *run(groups=nn.Module.parameters))
    with pytest.raises(CheckpointError, match="'adamw'"):
        mp.load(path, *run(OPTIMIZERS["sgd"]))
    mp.load(path, other := net(1))
    torch.testing.assert_close(other.state_dict(), model.state_dict())
    torch.save({"model": model.state_dict(), "optimizer": train(*run(optim.Adamax))[1].state_dict()}, path)
    with pytest.raises(CheckpointError, match="'adadelta'"):
        mp.load(path, *run(optim.Adadelta))


def test_renamed_modules_a_subclass_and_a_parameter_outside_the_model(path):
    class Own(optim.AdamW):
        pass

    def build(seed):
        return run(Own, seed, lambda model: [*model.parameters(), nn.Parameter(torch.ones(()))])

    model, opt = build(0)
    opt.param_groups[0]["params"][-1].grad = torch.ones(())
    train(model, opt)
    torch.save({"net": nn.Sequential(model).state_dict(), "optim": opt.state_dict()}, path)
    other = build(1)
    with pytest.raises(CheckpointError, match="rename="):
        mp.load(path, *other)
    with pytest.warns(UserWarning, match="starts afresh"):
        mp.load(path, *other, rename={"0": ""}, strict=False)
    assert_go_on_alike((model, opt), other)


def test_unique_shapes_and_saved_names_need_no_order(path, tmp_path):
    unique = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 5))
    for model, members in [(unique, list(unique.parameters())[::-1]), ((x := net()), list(x.named_parameters())[::-1])]:
        model, opt = train(model, optim.Adam(members))
        torch.save(model.state_dict(), path)
        torch.save(opt.state_dict(), tmp_path / "opt")
        convert([tmp_path / "opt", path], tmp_path / "out", overwrite=True)
        assert_moments(tmp_path / "out", model, opt)


def test_our_own_state_dict_keeps_its_masters_and_scaler(path, tmp_path):
    model, opt = run()
    model, opt = train(model, mp.wrap(model, opt, precision=mpcore.Policy("fp16", master="copy")))
    torch.save({"model": model.state_dict(), "optimizer": opt.state_dict()}, path)
    assert {note.kind for note in convert(path, tmp_path / "out").notes} == {"exact"}
    np.testing.assert_equal(
        dict(Checkpoint.read(tmp_path / "out").weights), {k: x.numpy() for k, x in opt.masters().items()}
    )


def aged(opt, **changes):
    """As torch 1.4 wrote it: ids for keys, Python's numbers for steps, and no word of the kind of decay."""
    saved, keys = copy.deepcopy(opt.state_dict()), ("lr", "betas", "eps", "weight_decay")
    groups = [
        {k: x[k] for k in keys} | {"params": [10**14 - i for i in x["params"]]} | changes for x in saved["param_groups"]
    ]
    return {
        "state": {10**14 - i: x | {"step": int(x["step"])} for i, x in saved["state"].items()},
        "param_groups": groups,
    }


@pytest.mark.parametrize("fused", [False, True])
def test_which_adam_it_was_stays_open_until_it_is_loaded(fused, path, tmp_path):
    model, opt = train(*run())
    state = aged(opt, bias_correction=True, step=3) if fused else aged(opt, amsgrad=False)
    for entry in state["state"].values() if fused else ():
        del entry["step"]
    torch.save(under_o2(model, opt) | {"optimizer": state}, path)
    assert any("--optimizer adamw" in note.text for note in convert(path, tmp_path / "open").notes)
    with pytest.warns(UserWarning, match="taken to be that of 'adamw'"):
        mp.load(tmp_path / "open", *(other := run(seed=1)))
    convert(path, tmp_path / "told", hints=Hints(optimizer="adamw"))
    assert Checkpoint.read(tmp_path / "told").rule["name"] == "adamw"
    assert_go_on_alike((model, opt), other)


@pytest.mark.parametrize("name", ["FusedAdam", "FusedLAMB", "FusedSGD"])
def test_apex_s_optimizers_take_their_state(name, path):
    from mpcore.torch.apex import optimizers

    cls = type(name, (getattr(optimizers, name),), {})  # torch gives a class a `step` of its own when it is first used.

    def make(members):
        return cls(members, lr=0.01, **({"momentum": 0.9} if name == "FusedSGD" else {}))

    model, opt = train(*run(make))
    torch.save({"model": model.state_dict(), "optimizer": opt.state_dict()}, path)
    mp.load(path, *(other := run(make, 1)))
    assert_go_on_alike((model, opt), other)


class DynamicLossScaler:
    def __init__(self):
        vars(self).update(cur_scale=512.0, cur_iter=10, last_overflow_iter=6, scale_factor=2.0, scale_window=1000)


def test_fp16_optimizer_has_masters_for_its_fp16_parameters_alone(path, tmp_path):
    model, opt = train(*run(groups=nn.Module.parameters))
    weights = {name: x if name.startswith("1.") else x.half() for name, x in model.state_dict().items()}
    masters = [p.detach() for name, p in model.named_parameters() if not name.startswith("1.")]
    outer = {"loss_scaler": DynamicLossScaler(), "optimizer_state_dict": opt.state_dict(), "fp32_from_fp16": [masters]}
    torch.save({"state_dict": weights, "optimizer": outer}, path)
    assert "FP16_Optimizer" in convert(path, tmp_path / "out", hints=Hints(usual_order=True)).format
    assert [Checkpoint.read(tmp_path / "out").scaler[key] for key in ("scale", "clean")] == [512, 3]
    mp.load(path, *(other := run(seed=1, groups=nn.Module.parameters)))
    assert_go_on_alike((model, opt), other)


def test_what_a_file_had_lost_is_reported(path, tmp_path):
    model, opt = train(*run())
    saved = under_o2(model, opt)
    for entry in saved["optimizer"]["state"].values():
        entry["exp_avg_sq"] = entry["exp_avg_sq"].half().float()
    saved["optimizer"]["state"][0]["exp_avg"] = saved["optimizer"]["state"][0]["exp_avg"].half()
    torch.save(saved, path)
    lost = " ".join(note.text for note in convert(path, tmp_path / "out").notes if note.kind == "lost")
    assert all(words in lost for words in ("flushed to 0", "kept in 16 bits", "no loss scale"))
    assert Checkpoint.read(tmp_path / "out").slots["0.weight"]["m"].dtype == np.float32


def test_several_models(path, tmp_path):
    parts = {"G": train(*run()), "D": train(head := nn.Linear(4, 1), optim.Adam(head.parameters()))}
    saved = {key: model.state_dict() for key, (model, _) in parts.items()}
    torch.save(saved | {f"opt_{key}": opt.state_dict() for key, (_, opt) in parts.items()}, path)
    with pytest.raises(CheckpointError, match=r"'G', 'D'.*--model-key"):
        convert(path, tmp_path / "out")
    convert(path, tmp_path / "out", hints=Hints(model_key="D"))
    assert_moments(tmp_path / "out", *parts["D"])
    other = {"G": run(seed=1), "D": (head := nn.Linear(4, 1), optim.Adam(head.parameters()))}
    mp.load(path, nn.ModuleDict({key: model for key, (model, _) in other.items()}), [opt for _, opt in other.values()])
    for key in parts:
        assert_go_on_alike(parts[key], other[key])
    torch.save({"ema": net(1).state_dict(), "model": saved["G"]}, path)
    model = net(2)
    assert list(mp.load(path, model)) == ["ema"]
    torch.testing.assert_close(model.state_dict(), saved["G"])


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_views_whole_models_and_values_are_read_and_nothing_is_run(protocol, zipped, path, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    flat, model = torch.arange(24.0), net()
    views = [
        flat[3:9].view(2, 3),
        flat.view(4, 6).T,
        flat[::5],
        flat[:1].expand(2, 2),
        flat[:0],
        flat[7],
        flat.bfloat16(),
    ]
    values = {"counts": collections.Counter([1]), "best": np.float32(0.5), "dtype": torch.half, "size": (2, 3)}
    rest = {"views": views, "args": argparse.Namespace(lr=1), "array": np.eye(2, 3).T, "loader": Trap()}
    torch.save({"model": model} | values | rest, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    with pytest.warns(UserWarning, match="Left out.*'loader'"):
        extra = mp.load(path, other := net(1))
    torch.testing.assert_close([extra.pop("views"), other.state_dict()], [views, model.state_dict()])
    np.testing.assert_array_equal(extra.pop("array"), rest["array"])
    assert extra == values | {"args": {"lr": 1}}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: {"w": torch.ones(1).expand(2**30)}, "far more"),
        (lambda: {"w": torch.eye(2).to_sparse(), "b": torch.ones(1)}, "dense tensor"),
        (lambda: optim.Adam(net().parameters()).state_dict(), "only an optimizer"),
    ],
)
def test_what_is_no_model_is_refused(value, message, path):
    torch.save(value(), path)
    with pytest.raises(CheckpointError, match=message):
        convert(path, path.with_name("out"))


@pytest.mark.parametrize("value", [torch.ones(3), {"last_epoch": 3}, None])
def test_a_file_without_weights_is_sound_and_can_be_looked_at(value, path):
    torch.save(value, path)
    assert sources.verified(path) == ("torch zip", True)
    with sources.opened(path, tolerant=True) as found:
        assert (found.contents.weights, found.contents.extra is None) == ({}, value is None)


def test_verifying_reads_a_tensor_that_is_out_of_reach(path):
    torch.save({"model": net().state_dict(), "data": torch.utils.data.TensorDataset(torch.full((9,), 7.0))}, path)
    path.write_bytes(path.read_bytes().replace(np.float32([7] * 9).tobytes(), bytes(36)))
    with pytest.raises(CheckpointError, match="damaged"):
        sources.verified(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_an_optimizer_that_was_pickled_whole_names_its_own_state(zipped, path, tmp_path):
    model, opt = train(*run(groups=lambda model: list(model.parameters())[::-1]))
    torch.save({"model": model, "optimizer": opt}, path, _use_new_zipfile_serialization=zipped)
    assert {note.kind for note in convert(path, tmp_path / "out").notes} == {"exact"}
    assert_moments(tmp_path / "out", model, opt)
    mp.load(path, *(other := run(seed=1, groups=nn.Module.parameters)))
    assert_go_on_alike((model, opt), other)


def test_optimizers_that_nothing_tells_apart_keep_their_places_aloud(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    opts = [train(layer, optim.Adam(layer.parameters()))[1] for layer in model]
    torch.save({"model": model.state_dict(), "a": opts[0].state_dict(), "b": opts[1].state_dict()}, path)
    with pytest.warns(UserWarning, match="may be swapped"):
        mp.load(path, model, opts)


def test_optimizers_of_one_size_are_told_apart_by_their_shapes(path):
    def build():
        model = nn.Sequential(*(nn.Linear(n, n) for n in (2, 2, 3, 3)))
        return model, [optim.Adam(model[:2].parameters()), optim.Adam(model[2:].parameters())]

    model, opts = build()
    torch.save({"optimizers": [train(model, x)[1].state_dict() for x in opts], "model": model.state_dict()}, path)
    other, its = build()
    mp.load(path, other, its[::-1])
    for opt, loaded in zip(opts, its, strict=True):
        assert_go_on_alike((model, opt), (other, loaded))


def test_a_lightning_checkpoint(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.save_hyperparameters()
            self.net = net(seed)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return [opt := optim.AdamW(grouped(self))], [optim.lr_scheduler.MultiStepLR(opt, [9])]

    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(max_steps=2, logger=False, default_root_dir=tmp_path, accelerator="cpu")
        trainer.fit(module := Module(0), torch.utils.data.DataLoader(torch.randn(6, 4), 3))
    (file,), other = tmp_path.glob("checkpoints/*"), Module(1)
    (opt,), (schedule,) = other.configure_optimizers()
    schedule.load_state_dict(mp.load(file, other, opt)["lr_schedulers"][0])
    assert schedule.state_dict() == trainer.lr_scheduler_configs[0].scheduler.state_dict()
    assert_go_on_alike((module, trainer.optimizers[0]), (other, opt))


def test_a_folder_of_the_hugging_face_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=2, n_head=1)
    settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "lr_scheduler_type": "constant", "report_to": []}
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4
    with warnings.catch_warnings(action="ignore"):
        arguments = transformers.TrainingArguments(tmp_path, weight_decay=0, **settings)
        trainer = transformers.Trainer(model := transformers.GPT2LMHeadModel(config), arguments, train_dataset=data)
        trainer.train()
    names = tuple(dict(model.named_parameters()))
    for order, message in [
        ((), r"no names.*Pass --order FILE with the output of print"),  # Its weights are sorted.
        (names[:-4], "no names"),
        ([f"gpt.{name}" for name in names], "none of the file's"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            convert(tmp_path, tmp_path / "out", hints=Hints(order=order))
    owners = {p: f"module.{name}" for name, p in model.named_parameters()}
    for order in (names, [owners[p] for group in trainer.optimizer.param_groups for p in group["params"]]):
        convert(tmp_path, tmp_path / "out", hints=Hints(order=order), overwrite=True)
        assert_moments(tmp_path / "out", model, trainer.optimizer.optimizer)
    other = transformers.GPT2LMHeadModel(config)
    opt = optim.AdamW(other.parameters(), lr=arguments.learning_rate, weight_decay=0)
    assert mp.load(tmp_path, other, opt)["trainer_state"]["global_step"] == 2
    assert_go_on_alike((model, trainer.optimizer.optimizer), (other, opt))


def test_shards_with_an_index(tmp_path):
    weights = net().state_dict()
    index = {name: f"model-{name[0]}.safetensors" for name in weights}
    for shard in set(index.values()):
        safetensors.torch.save_file({k: x for k, x in weights.items() if index[k] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    mp.load(tmp_path, other := net(1))
    torch.testing.assert_close(other.state_dict(), weights)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"lacks 'model-1\.safetensors'"):
        mp.load(tmp_path, other)


def test_damage_and_odd_structures_raise_only_our_own_error(path, tmp_path):
    saved = under_o2(*train(*run())) | {"scaler": torch.amp.GradScaler("cpu").state_dict()}
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    worked = set()
    for turn, data in enumerate(fuzzing.mutations(path.read_bytes(), 100)):
        path.write_bytes(data)
        worked.add(fuzzing.use(path, tmp_path / "out", turn))
    for turn, tree in enumerate(fuzzing.variants(saved, 100)):
        torch.save(tree, path)
        worked.add(fuzzing.use(path, tmp_path / "out", turn))
        with warnings.catch_warnings(action="ignore"), suppress(CheckpointError):
            mp.load(path, *run())
    assert worked == {True, False}

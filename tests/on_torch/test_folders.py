"""The folders of sharded runs, and the plain weights that are written from any run."""

import json
import math
import pickle
import resource
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import mpcore.torch as mp
from mpcore import Checkpoint, CheckpointError, ConfigError, Policy, rules
from mpcore.checkpoint import sources
from mpcore.checkpoint.conversion import convert
from mpcore.checkpoint.foreign.request import Hints
from mpcore.cli import main
from tests import fuzzing
from tests.on_torch import ranks

DEEPSPEED = Path(__file__).parents[1] / "data" / "deepspeed"
OPTIM = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def network(seed=0):
    torch.manual_seed(seed)
    layers = {"embed": nn.Embedding(7, 5), "up": nn.Linear(5, 5), "down": nn.Linear(5, 5), "norm": nn.LayerNorm(5)}
    model = nn.ModuleDict(layers | {"head": nn.Linear(5, 7, bias=False)})
    model.head.weight = model.embed.weight
    return model


def adamw(model, direction=1):
    groups = [[p for p in model.parameters() if p.ndim == rank and p.requires_grad][::direction] for rank in (2, 1)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}], 0.01)


def train(model, optimizer, seeds=(1, 2, 3)):
    for seed in seeds:
        draw = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=draw) if parameter.requires_grad else None
        optimizer.step()
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_goes_on(source, model, optimizer, other=None):
    other = other or network(1)
    mp.load(source, other, theirs := adamw(other))
    torch.testing.assert_close(train(other, theirs, [4]), train(model, optimizer, [4]), rtol=0, atol=0)


def inspected(capsys, *words):
    with pytest.raises(SystemExit):
        main(["inspect", *map(str, words)])
    return capsys.readouterr().out


class DynamicLossScaler(SimpleNamespace):
    """With the attributes of DeepSpeed's."""


def save_as_zero(folder, model, optimizer, stage, size, *, dtype=torch.bfloat16, gap=0):
    """DeepSpeed's layout, for the numbers of ranks, stages and precisions of which no real folder is at hand."""
    folder.mkdir(parents=True)
    names = {p: name for name, p in model.named_parameters()}
    groups = [group["params"] for group in optimizer.param_groups]
    flats = (
        [[p] for group in groups for p in group] if stage == 3 and gap else groups
    )  # As a small sub_group_size does.

    def padded(values, multiple):
        return nn.functional.pad(values.detach().flatten(), (0, -values.numel() % multiple))

    def share(tensors, rank):
        if stage == 3:
            return torch.cat([padded(x, size).view(size, -1)[rank] for x in tensors])
        whole = torch.cat([nn.functional.pad(x.flatten(), (0, gap)) for x in tensors])
        return padded(whole, 2 * size).view(size, -1)[rank].clone()

    def master(tensors, rank):
        piece = share(tensors, rank)
        return piece if stage == 3 else piece[: max(0, sum(x.numel() + gap for x in tensors) - rank * len(piece))]

    frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
    buffers, steps = dict(model.named_buffers()), int(optimizer.state[groups[0][0]]["step"])
    scaler = DynamicLossScaler(cur_scale=4096.0, cur_iter=5, last_overflow_iter=1, scale_factor=2.0, scale_window=500)
    vars(scaler).update(min_scale=1, delayed_shift=2, cur_hysteresis=1, consecutive_hysteresis=False)
    for rank in range(size):
        state = {
            k: {key: share([optimizer.state[p][key] for p in flat], rank) for key in ("exp_avg", "exp_avg_sq")}
            | {"step": steps}
            for k, flat in enumerate(flats)
        }
        fused = [  # The groups of DeepSpeed's own Adam.
            {key: group[key] for key in ("lr", "betas", "eps", "weight_decay")}
            | {"bias_correction": True, "params": [k for k, flat in enumerate(flats) if flat[0] in {*group["params"]}]}
            for group in optimizer.param_groups
        ]
        inner, masters = {"state": state, "param_groups": fused}, [master(flat, rank) for flat in flats]
        own = {"optimizer_state_dict": inner, "fp32_flat_groups": masters, "partition_count": size}
        if stage < 3:
            own = {"base_optimizer_state": inner, "single_partition_of_fp32_groups": masters}
            own |= {"partition_count": [size] * 2, "param_alignment_paddings": [[gap] * len(x) for x in flats]}
        own |= {"zero_stage": stage, "loss_scaler": scaler}
        torch.save({"optimizer_state_dict": own}, folder / OPTIM.format(rank))
        module = {k: x.to(dtype) if stage < 3 else torch.empty(0, dtype=dtype) for k, x in model.state_dict().items()}
        saved = {
            "module": module | buffers,
            "buffer_names": list(buffers),
            "param_shapes": [{names[p]: p.shape for p in flat} for flat in flats],
            "shared_params": {"head.weight": "embed.weight"},
            "frozen_param_shapes": {name: p.shape for name, p in frozen.items()},
            "frozen_param_fragments": {name: share([p], rank).to(dtype) for name, p in frozen.items()},
            "ds_config": {"optimizer": {"type": "Adam"}},
            "global_steps": steps + 2,
            "skipped_steps": 2,
        }
        torch.save(saved, folder / f"{f'zero_pp_rank_{rank}_' * (stage == 3)}mp_rank_00_model_states.pt")
    return folder


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_deepspeeds_own_folders_give_its_masters_and_moments(name, path):
    right = np.load(DEEPSPEED / f"{name}.npz")
    done = convert(DEEPSPEED / name, path)
    assert {note.kind for note in done.notes} == {"exact"}
    assert sources.verified(DEEPSPEED / name) == ("DeepSpeed ZeRO", True)
    for source in (DEEPSPEED / name, DEEPSPEED / name / "global_step3", path):
        optimizer = adamw(model := network(), -1)
        assert mp.load(source, model, optimizer)["epoch"] == 2
        for key, parameter in model.named_parameters():
            state = optimizer.state[parameter]
            found = [parameter.detach(), state["exp_avg"], state["exp_avg_sq"], state["step"]]
            expected = [*(right[f"{kind}/{key}"] for kind in ("weight", "m", "v")), right["step"]]
            np.testing.assert_equal([x.numpy() for x in found], expected)
        assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.0]


@pytest.mark.parametrize(("stage", "size", "gap"), [(1, 1, 0), (1, 3, 3), (2, 12, 0), (3, 1, 0), (3, 3, 1), (3, 11, 0)])
def test_zero_goes_on_from_any_number_of_ranks(stage, size, gap, tmp_path, path):
    def build(seed):
        model = network(seed)
        model.down.weight.requires_grad_(False).copy_(model.down.weight.half())
        model.register_buffer("table", torch.rand(3))
        return model

    train(model := build(0), optimizer := adamw(model, -1))
    folder = save_as_zero(tmp_path / "global_step3", model, optimizer, stage, size, dtype=torch.float16, gap=gap)
    convert(tmp_path, path)
    found = Checkpoint.read(path)
    assert (list(found.buffers), found.rule["name"], found.policy.loss_scale.growth_interval) == (
        ["table"],
        "adamw",
        500,
    )
    assert found.scaler == {"scale": 4096, "clean": 3, "credit": 1, "steps": 3, "skips": 2, "streak": 0}
    assert_goes_on(folder, model, optimizer, build(1))


@pytest.mark.skipif(sys.platform != "linux", reason="it counts open files")
def test_more_ranks_than_a_process_may_open_files(tmp_path, path):
    expected = train(model := network(), optimizer := adamw(model))
    folder, limits = (
        save_as_zero(tmp_path / "step", model, optimizer, 3, 30),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/proc/self/fd").iterdir())) + 10, limits[1]))
    try:
        convert(folder, path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_equal(Checkpoint.read(path).weights["up.weight"], expected["up.weight"].numpy())


@pytest.mark.parametrize("stage", [2, 3])
def test_a_zero_folder_that_is_not_one_whole_save_is_refused_by_name(stage, tmp_path, path):
    train(model := network(), optimizer := adamw(model))
    good = save_as_zero(tmp_path / "good", model, optimizer, stage, 3)
    wider = save_as_zero(tmp_path / "wider", model, optimizer, stage, 4)
    train(model, optimizer, range(4))
    later = save_as_zero(tmp_path / "later", model, optimizer, stage, 3)
    weights = max(file.name for file in good.glob("*model_states.pt"))

    def flip(file):
        data, first = file.read_bytes(), torch.load(file, weights_only=False)["optimizer_state_dict"]
        master = first.get("fp32_flat_groups", first.get("single_partition_of_fp32_groups"))[0].detach().numpy()
        at = data.index(master.tobytes())
        file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])

    for name, spoil, message in [
        (OPTIM.format(2), Path.unlink, f"lacks '{OPTIM.format(2)}'"),
        (OPTIM.format(0), Path.unlink, f"lacks '{OPTIM.format(0)}'"),
        (weights, Path.unlink, f"lacks '{weights}'"),
        (OPTIM.format(1), later, f"different steps.*{OPTIM.format(1)}' is at step 7"),
        (weights, later, f"{weights}.*different steps|different steps.*{weights}"),
        (OPTIM.format(3), wider, "number of ranks"),
        (OPTIM.format(1), flip, f"{OPTIM.format(1)}': a tensor is damaged"),
        ("mp_rank_01_model_states.pt", Path.touch, "mp_rank_01.*tensor-parallel"),
        ("layer_01-model_00-model_states.pt", Path.touch, "pipeline-parallel"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", Path.touch, "expert-parallel"),
    ]:
        shutil.copytree(good, folder := tmp_path / "spoiled")
        spoil(folder / name) if callable(spoil) else shutil.copy(spoil / name, folder)
        with pytest.raises(CheckpointError, match=message):
            convert(folder, path)
        shutil.rmtree(folder)
    assert {each.name for each in tmp_path.iterdir()} == {"good", "wider", "later"}


def test_a_model_file_one_step_behind_is_refused_unless_its_release_stepped_at_the_start(tmp_path, path):
    train(model := network(), optimizer := adamw(model))
    file = next(save_as_zero(tmp_path / "step", model, optimizer, 3, 1).glob("*model_states.pt"))
    behind = torch.load(file) | {"global_steps": 2, "skipped_steps": 0}
    torch.save(behind | {"ds_version": "0.20.3"}, file)
    with pytest.raises(CheckpointError, match="different steps"):
        convert(file.parent, path)
    torch.save(behind | {"ds_version": "0.9.5"}, file)
    convert(file.parent, path)


def test_zero_under_autocast_keeps_its_loss_scale(tmp_path, path):
    train(model := network(), optimizer := adamw(model))
    convert(save_as_zero(tmp_path / "step", model, optimizer, 2, 2, dtype=torch.float32), path)
    assert Checkpoint.read(path).scaler["scale"] == 4096


def test_a_tied_run_equals_the_plain_weights_in_a_folder(tmp_path):
    assert convert(DEEPSPEED / "zero3", tmp_path, to="safetensors").outputs == (str(tmp_path / "model.safetensors"),)
    with pytest.raises(SystemExit) as exit:
        main(["diff", str(DEEPSPEED / "zero3"), str(tmp_path), "--weights-only"])
    assert not exit.value.code


@pytest.mark.parametrize("name", ["release/", "new/llama-3.1/"])
def test_plain_weights_make_their_folder(name, tmp_path):
    convert(DEEPSPEED / "zero3", f"{tmp_path}/{name}", to="safetensors")
    assert "up.weight" in safetensors.torch.load_file(tmp_path / name / "model.safetensors")


@pytest.mark.parametrize("to", [None, "torch", "mxnet"])
def test_a_folders_name_never_becomes_a_files(to, tmp_path):
    with pytest.raises(CheckpointError, match="Name a file"):
        convert(DEEPSPEED / "zero3", f"{tmp_path}/release/", to=to)
    assert not list(tmp_path.iterdir())


def test_a_weight_that_was_edited_after_zeros_step_stands(tmp_path, path):
    train(model := network(), optimizer := adamw(model))
    file = save_as_zero(tmp_path / "step", model, optimizer, 2, 2) / "mp_rank_00_model_states.pt"
    (saved := torch.load(file))["module"]["up.bias"].fill_(2)
    torch.save(saved, file)
    assert any("'up.bias' do not round" in note.text for note in convert(file.parent, path).notes)
    assert Checkpoint.read(path).weights["up.bias"].tolist() == [2] * 5


def test_a_part_of_a_run_is_never_called_healthy_or_exact(tmp_path, path, capsys):
    rounded = DEEPSPEED / "zero2/global_step3/mp_rank_00_model_states.pt"
    (note,) = convert(rounded, path).notes
    assert (note.kind, "optim_states" in note.text) == ("approximate", True)
    assert "Healthy" not in inspected(capsys, rounded)
    assert "Healthy" in inspected(capsys, DEEPSPEED / "zero2")
    ungathered = tmp_path / "pytorch_model.bin"
    torch.save({name: torch.empty(0) for name in (*network().state_dict(), "cls_token")}, ungathered)
    assert json.loads(inspected(capsys, ungathered, "--json"))["health"]["ok"] is False
    for source in (ungathered, *(DEEPSPEED / "zero3/global_step3").iterdir()):
        with pytest.raises(CheckpointError, match="ZeRO"):
            convert(source, tmp_path / "out")


@pytest.mark.parametrize("form", ["by name", "by place", "flattened", "accelerate"])
def test_a_distributed_checkpoint_goes_on(form, tmp_path):
    train(model := network(), optimizer := adamw(model, 1 if form == "by place" else -1))
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    weights, state = get_state_dict(model, optimizer, options=options)
    folders = {
        "by name": {"": {"app": {"model": weights, "optim": state}}},
        "by place": {"": {"model": weights, "optimizer": optimizer.state_dict()}},
        "flattened": {"": weights | {"optimizer": state, "train_state": {"step": 3}}},
        "accelerate": {"pytorch_model_fsdp_0": {"model": weights}, "optimizer_0": {"optimizer": state}},
    }
    for name, values in folders[form].items():
        dcp.save(values, checkpoint_id=tmp_path / "step-3" / name, no_dist=True)
    assert sources.verified(tmp_path) == ("torch.distributed.checkpoint", True)
    assert_goes_on(tmp_path, model, optimizer)


def _save_sharded(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, model = init_device_mesh("cpu", (3,)), network()
    optimizer = adamw(model)

    def sharded(x):
        return distribute_tensor(x, mesh, [Shard(int(x.shape == (5, 5)))]) if x.ndim else x

    for seeds in ((1, 2, 3), (4,)):
        train(model, optimizer, seeds)
        weights, state = get_state_dict(model, optimizer)
        state["state"] = {name: {k: sharded(x) for k, x in entry.items()} for name, entry in state["state"].items()}
        top = {"model": {name: sharded(x) for name, x in weights.items()}, "optimizer": state}
        dcp.save(top, checkpoint_id=folder / f"step-{seeds[-1]}")


def test_uneven_shards_of_rows_and_columns_are_joined_and_a_mix_of_saves_is_not(tmp_path, path):
    ranks.launch(3, _save_sharded, tmp_path)
    train(model := network(), optimizer := adamw(model))
    assert_goes_on(folder := tmp_path / "step-3", model, optimizer)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.state_dict_metadata["model.up.weight"].chunks.pop()
    for name, content, message in [
        ("__1_0.distcp", (tmp_path / "step-4/__1_0.distcp").read_bytes(), "'__1_0.distcp' is at step 4"),
        ("__1_0.distcp", b"PK", "'__1_0.distcp': expected .* cut short"),
        ("__1_0.distcp", None, "lacks '__1_0.distcp'"),
        (".metadata", pickle.dumps(metadata), "'model.up.weight' overlap, or leave gaps"),
        (".metadata", None, "lacks .metadata"),
    ]:
        before = (folder / name).read_bytes()
        (folder / name).write_bytes(content) if content else (folder / name).unlink()
        with pytest.raises(CheckpointError, match=message):
            convert(folder, path)
        (folder / name).write_bytes(before)
    assert not path.exists()


@pytest.mark.parametrize("kind", ["zero2", "zero3", "dcp"])
def test_a_damaged_folder_raises_only_our_own_error(kind, tmp_path, path):
    folder = tmp_path / "step"
    if kind == "dcp":
        train(model := nn.Linear(2, 2), optimizer := torch.optim.Adam(model.parameters()))
        dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder, no_dist=True)
        for turn, data in enumerate(fuzzing.mutations((folder / ".metadata").read_bytes(), 40)):
            (folder / ".metadata").write_bytes(data)
            fuzzing.use(folder, path, turn)
        return
    train(model := network(), optimizer := adamw(model))
    for file in sorted(save_as_zero(folder, model, optimizer, int(kind[-1]), 1).iterdir()):
        saved = torch.load(file, weights_only=False)
        for turn, changed in enumerate(fuzzing.variants(saved, 20)):
            torch.save(changed, file)
            fuzzing.use(folder, path, turn)
        torch.save(saved, file)


def test_names_that_key_the_state_outrank_any_order(tmp_path, path):
    train(model := network(), optimizer := adamw(model, -1))
    weights, state = get_state_dict(model, optimizer)
    torch.save({"model": weights, "optimizer": state}, file := tmp_path / "named.pt")
    convert(file, path, hints=Hints(usual_order=True))
    assert_goes_on(path, model, optimizer)
    torch.save(
        {
            "model": {name.replace("up", "in").replace("down", "out"): x for name, x in weights.items()},
            "optimizer": state,
        },
        file,
    )
    with pytest.raises(CheckpointError, match="does not fit the names in the file"):
        convert(file, tmp_path / "out", hints=Hints(usual_order=True))


def test_tensors_that_were_on_a_tpu_are_read(path):
    class OnXla(SimpleNamespace):
        def __reduce_ex__(self, protocol):
            return torch._utils._rebuild_device_tensor_from_numpy, (self.x.numpy(), self.x.dtype, "xla:0", False)

    torch.save({name: OnXla(x=x) for name, x in network().state_dict().items()}, path)
    mp.load(path, other := network(1))
    torch.testing.assert_close(other.state_dict(), network().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "master", "average"), [("fp32", "copy", False), ("bf16", "param", True), ("fp16", "copy", True)]
)
def test_from_pretrained_loads_the_masters_or_the_averages(dtype, master, average, tmp_path, path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=7, n_positions=5, n_embd=4, n_layer=1, n_head=2))
    model.config.save_pretrained(tmp_path)
    opt = mp.wrap(model, adamw(model), precision=Policy("bf16", master=master), average=0.5, fused=False)
    opt.scale(sum(p.float().square().sum() + p.float().sum() for p in model.parameters())).backward()
    opt.step()
    mp.save(path, model, opt)
    dcp.save({"model": model.state_dict(), "optimizer": opt.state_dict()}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    kind = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    expected = {name: x.to(kind) for name, x in (opt.averages() if average else opt.masters()).items()}
    for source in (path, tmp_path / "dcp"):
        hints = Hints(dtype=dtype, average=average)
        convert(source, tmp_path / "model.safetensors", to="safetensors", hints=hints, overwrite=True)
        loaded, report = GPT2LMHeadModel.from_pretrained(tmp_path, output_loading_info=True, dtype=kind)
        assert not any(report.values())
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
        torch.testing.assert_close(dict(loaded.named_parameters()), expected, rtol=0, atol=0)


def test_plain_weights_refuse_what_their_dtype_cannot_hold(tmp_path, path):
    torch.save({"mask": torch.tensor([-math.inf, 65519.0]), "w": torch.tensor([1.0, -65520.0])}, file := tmp_path / "a")
    for hints, message in [(Hints(dtype="fp16"), "'w' has a value of -65520"), (Hints(average=True), "no averages")]:
        with pytest.raises(CheckpointError, match=message):
            convert(file, path, to="safetensors", hints=hints)
    with pytest.raises(ConfigError, match="--to safetensors"):
        convert(file, path, hints=Hints(dtype="fp16"))
    assert list(tmp_path.iterdir()) == [file]
    convert(file, path, to="safetensors", hints=Hints(dtype="bf16"))
    torch.testing.assert_close(
        safetensors.torch.load_file(path), {k: x.bfloat16() for k, x in torch.load(file).items()}
    )


def test_gpt2s_dense_layers_reach_flax_as_they_are_stored(tmp_path, path):
    from flax import serialization

    shapes = {"c_attn": (4, 12), "c_proj": (4, 4)}
    weights = {f"{name}.weight": torch.rand(shape) for name, shape in shapes.items()}
    torch.save(weights | {f"{name}.bias": torch.rand(shape[1]) for name, shape in shapes.items()}, tmp_path / "a")
    convert(tmp_path / "a", path, to="flax")
    for name, layer in serialization.msgpack_restore(path.read_bytes())["params"].items():
        np.testing.assert_equal(layer["kernel"], weights[f"{name}.weight"].numpy())


class OwnAdamW(torch.optim.Optimizer):
    """Its slots have names of its own, and the second moment comes first."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "b1": 0.8, "b2": 0.9, "eps": 1e-6, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["step"] = step = state.get("step", 0) + 1
            state["second"] = v = 0.9 * state.get("second", 0) + 0.1 * p.grad**2
            state["first"] = m = 0.8 * state.get("first", 0) + 0.2 * p.grad
            p -= 0.01 * m / (1 - 0.8**step) / ((v / (1 - 0.9**step)).sqrt() + 1e-6)


@pytest.mark.parametrize("slots", [("v", "m"), ("first=m", "second=v")])
def test_a_users_optimizer_becomes_the_rule_that_is_named(slots, tmp_path, path):
    train(model := network(), optimizer := OwnAdamW(model.parameters()))
    mp.save(ours := tmp_path / "ours", model, optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, theirs := tmp_path / "theirs")
    expected = train(model, optimizer, [4])
    for source in (ours, theirs):
        hints = Hints(optimizer="adamw", slots=slots, usual_order=True)
        done = convert(source, path, hints=hints, overwrite=True)
        assert not any("Every value" in note.text for note in done.notes)
        convert(source, tmp_path / "plain", to="torch", hints=hints, overwrite=True)
        for file, build in [(path, lambda x: mp.from_rule(rules.adamw(), x)), (tmp_path / "plain", torch.optim.AdamW)]:
            mp.load(file, other := network(1), live := build(other.parameters()))
            torch.testing.assert_close(train(other, live, [4]), expected)


def test_a_rule_that_does_not_fit_is_refused(tmp_path, path):
    train(model := network(), optimizer := OwnAdamW(model.parameters()))
    mp.save(own := tmp_path / "own", model, optimizer)
    for source, optimizer, slots, message in [
        (own, "lamb", (), "saved slots are 'second', 'first'.*--slots m,v"),
        (own, "lamb", ("v",), "saved slots are"),
        (own, "lamb", ("v", "v"), "saved slots are"),
        (own, "lamb", ("third=v", "first=m"), "saved slots are"),
        (own, "lamb", ("m", "v"), "negative values"),
        (own, "lamp", (), "no built-in rule"),
        (own, None, ("v", "m"), "needs the rule"),
        (DEEPSPEED / "zero2", "lamb", (), "own rule is 'adamw'"),
    ]:
        with pytest.raises((CheckpointError, ConfigError), match=message):
            convert(source, path, hints=Hints(optimizer=optimizer, slots=slots))
    assert not path.exists()

"""The audit's answers, each against a cast copy that the test runs itself."""

import copy
import dataclasses
import json
import math
import random
import re
import runpy
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import mpcore.torch as mp
from mpcore import ConfigError, Policy
from mpcore.torch._audit import mend


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Net(nn.Module):
    """A module made of a function and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def linear(gain=1.0, size=16):
    layer = nn.Linear(size, size, bias=False)
    layer.weight.data *= gain
    return layer


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 8))


def batch(rows=64):
    return torch.randn(rows, 16, generator=torch.Generator().manual_seed(1))


def true_drift(model, x, precision):
    with torch.no_grad():
        expected, found = copy.deepcopy(model).eval()(x), mp.cast(copy.deepcopy(model), precision).eval()(x)
    return float((found - expected).norm() / expected.norm())


def is_mended(model, x, paths):
    try:
        return true_drift(model, x, Policy("fp16", keep_fp32=paths)) <= 0.01
    except (RuntimeError, ConfigError):
        return False


def overflowed(report):
    return [layer.name for layer in report.layers if layer.overflowed]


# Is it safe?


@pytest.mark.parametrize("precision", ["fp16", torch.bfloat16, Policy("bf16", master="param"), "fp32"])
def test_drift_and_agreement_are_those_of_a_cast_copy(precision):
    model, x = mlp(), batch(2048)
    report = mp.audit(model, x, precision=precision)
    agrees = model.eval()(x).argmax(1) == mp.cast(copy.deepcopy(model), precision)(x).argmax(1)
    assert report.drift == pytest.approx(true_drift(model, x, precision), rel=1e-4)
    assert report.agreement == agrees.double().mean()
    assert (report.safe, report.keep_fp32, report.mended, overflowed(report)) == (True, [], None, [])
    assert {layer.name for layer in report.layers} == {"", "0", "1", "2", "3", "4"}
    assert report.speedup == report.fp32_seconds / report.seconds > 0


def chain():
    return nn.Sequential(linear(), linear(1e5), nn.ReLU(), linear(1e-5), linear())


def twice():
    return nn.Sequential(linear(1e5), nn.LayerNorm(16), linear(), linear(1e5), nn.LayerNorm(16), linear())


def residual():
    """No layer's output overflows. Their sum does."""
    a, b = nn.Linear(16, 16), nn.Linear(16, 16)
    a.bias.data[0] = b.bias.data[0] = 4e4
    return nn.Sequential(Net(lambda m, x: m.a(x) + m.b(x), a=a, b=b), nn.LayerNorm(16), linear())


def attention():
    block = Net(lambda m, x: (m.q(x) @ m.k(x).T).softmax(-1) @ x, q=linear(300), k=linear(300))
    return nn.Sequential(block, linear())


def silent():
    """The square overflows, and what comes out is a finite zero."""
    return nn.Sequential(linear(3e3), Net(lambda _, x: x * (x * x).mean(-1, keepdim=True).rsqrt()), linear())


def masked():
    return nn.Sequential(linear(), Net(lambda _, x: x.masked_fill(torch.arange(16) > 9, -1e9).softmax(-1)), linear())


def own_parameter():
    return Net(
        lambda m, x: m.norm(m.fc(x) * m.gain),
        fc=linear(),
        norm=nn.LayerNorm(16),
        gain=nn.Parameter(torch.tensor([1e5])),
    )


@pytest.mark.parametrize(
    ("make", "culprits", "size"),
    [
        (chain, ["1"], 2),
        (twice, ["0", "3"], 2),
        (residual, ["0"], 1),
        (attention, ["0"], 1),
        (silent, ["1"], 1),
        (masked, ["1"], 1),
        (own_parameter, [""], 1),
        (lambda: linear(1e5), [""], 1),
    ],
)
@pytest.mark.usefixtures("none_is_small")
def test_an_overflow_is_traced_to_its_layer_and_mended_by_a_list_with_nothing_to_spare(make, culprits, size):
    model, x = make(), batch()
    report = mp.audit(model, x, precision="fp16")
    assert not report.safe
    assert not is_mended(model, x, [])
    assert [layer.name for layer in report.layers if layer.added > 0.5] == culprits
    assert len(report.keep_fp32) == size
    assert is_mended(model, x, report.keep_fp32)
    assert not any(is_mended(model, x, set(report.keep_fp32) - {path}) for path in report.keep_fp32)
    assert report.mended.safe
    assert report.mended.drift == pytest.approx(true_drift(model, x, Policy("fp16", keep_fp32=report.keep_fp32)), 1e-3)
    assert f"keep_fp32={report.keep_fp32!r}" in str(report)
    assert (report.error is not None) == (report.speedup is None) == (make is masked)


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_just_the_paths_that_are_needed_in_few_trials(seed):
    model = nn.Sequential(*(nn.Sequential(*(nn.Sequential(nn.ReLU(), nn.ReLU()) for _ in range(4))) for _ in range(24)))
    needed = random.Random(seed).sample([name for name, _ in model.named_modules() if name.count(".") == 2], 3)
    tried = []

    def mends(paths):
        tried.append(paths)
        return all(any(f"{leaf}.".startswith(f"{path}.") for path in paths) for leaf in needed)

    assert sorted(mend.search(model, [], mends)) == sorted(needed)
    assert len(tried) < 70


def test_out_of_trials_the_list_is_longer_and_still_mends(monkeypatch):
    monkeypatch.setattr(mend, "TRIALS", 1)
    model = chain()
    report = mp.audit(model, batch(), precision="fp16")
    assert len(report.keep_fp32) == 5
    assert is_mended(model, batch(), report.keep_fp32)


def test_no_list_is_given_where_none_mends():
    report = mp.audit(Net(lambda m, x: m.fc(x) @ x.T, fc=linear()), batch() * 300, precision="fp16")
    assert (report.safe, report.drift, report.keep_fp32, report.mended) == (False, math.inf, [], None)
    assert "No keep_fp32 list mends it" in str(report)


def test_the_policys_own_globs_stay_in_the_list_and_one_that_matches_nothing_warns_once():
    with pytest.warns(UserWarning, match="nothing in the model matches 'typo'") as caught:
        report = mp.audit(chain(), batch(), precision=Policy("fp16", keep_fp32=["[01]", "typo"]))
    assert len(caught) == 1
    assert report.keep_fp32 == ["[01]", "typo", "3"]


def test_a_shared_offset_does_not_hide_changed_choices():
    model = nn.Sequential(linear(), nn.Linear(16, 64))
    model[1].bias.data -= 100
    report = mp.audit(model, batch(), precision="bf16")
    assert report.drift < 0.005
    assert report.agreement < 0.9
    assert report.keep_fp32 == ["1"]


def test_an_overflow_that_these_outputs_survive_is_unsafe_and_mended_too():
    report = mp.audit(nn.Sequential(linear(1e5), nn.Tanh(), linear()), batch(), precision="fp16")
    assert report.drift < report.tolerance
    assert (overflowed(report), report.keep_fp32, overflowed(report.mended)) == (["0"], ["0"], [])
    assert "The drift is small, but a layer overflows" in str(report)


def test_a_tighter_tolerance_keeps_more():
    report = mp.audit(mlp(), batch(), precision="bf16", tolerance=1e-5)
    assert report.mended.drift <= 1e-5 < report.drift


@pytest.mark.parametrize("fill", [-math.inf, -1e9, None])
def test_masks_are_neither_overflow_nor_a_cover_for_drift(fill):
    def forward(m, x):
        y = m.fc(x)
        return y.masked_fill(torch.arange(16) > 9, fill or torch.finfo(y.dtype).min)

    report = mp.audit(Net(forward, fc=linear()), batch(), precision="bf16" if fill == -1e9 else "fp16")
    assert report.safe
    assert 1e-4 < report.drift < 1e-2
    assert overflowed(report) == []


def test_values_near_the_limit_get_a_note():
    model = nn.Sequential(nn.Linear(16, 16))
    model[0].bias.data += 5e4
    assert (
        "within a factor of 2"
        in mp.audit(Net(lambda m, x: m.fc(x).mean(), fc=model), batch(), precision="fp16").notes[0]
    )


# Is it faster, and why not?


@pytest.mark.usefixtures("none_is_small")
def test_memory_counts_weights_and_the_activations_alive_at_once():
    model = nn.Sequential(nn.Embedding(1000, 16), *(nn.Tanh() for _ in range(5)), Net(lambda _, x: x[0, 0].clone()))
    report = mp.audit(model, torch.zeros(10, 50, dtype=torch.long), precision="bf16")
    assert report.fp32_memory == 4 * (1000 * 16 + 2 * 500 * 16) == 2 * report.memory


def test_each_reason_is_given_only_where_it_applies(monkeypatch):
    def reasons(size, rows, *keep, units):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": units}, raising=False)
        model = nn.Sequential(linear(size=size), linear(size=size))
        return mp.audit(model, torch.randn(rows, size), precision=Policy("bf16", keep_fp32=keep)).reasons

    assert "no bf16 units" in reasons(128, 128, units=False)["hardware"]
    assert not {"hardware", "sizes", "batch"} & set(reasons(128, 128, units=True))
    assert "'0' (129 x 129)" in reasons(129, 128, units=True)["sizes"]
    assert "fewer than 32 rows" in reasons(128, 1, units=True)["batch"]
    kept = reasons(128, 128, "1", units=True)["fp32"]
    assert "50% of the matrix arithmetic stayed in fp32 or wider, in '1'" in kept


@pytest.mark.usefixtures("none_is_small")
def test_a_model_that_is_all_in_16_bits_has_no_fp32_reason():
    model = nn.Sequential(nn.Embedding(10, 16), *(linear() for _ in range(8)))
    assert "fp32" not in mp.audit(model, torch.arange(10), precision="bf16").reasons


def test_the_report_is_plain_data_and_prints_names_as_text():
    model = nn.Sequential()
    model.add_module("[red]\x1b[2J", linear(1e5))
    report = mp.audit(model, batch(), precision="fp16")
    assert json.loads(json.dumps(dataclasses.asdict(report)))["mended"]["keep_fp32"] == ["[red]\x1b[2J"]
    assert "\x1b" not in str(report)
    assert re.search(r"Is it safe\? No.*Is it faster\?.*batch is too small", str(report), re.DOTALL)


# The model is left alone.


def snapshot(model):
    def of(module):
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        hooks = {key: list(value) for key, value in vars(module).items() if "hook" in key and isinstance(value, dict)}
        facts = [(id(x), x.data_ptr(), x._version, x.dtype, x.requires_grad, id(x.grad), x.tolist()) for x in tensors]
        return module.training, set(vars(module)), hooks, facts

    generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return [of(module) for module in model.modules()], generators, torch.is_autocast_enabled("cpu")


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


def compiled_child(model):
    model[4] = torch.compile(model[4], backend="eager")
    return model


def with_a_lock_and_a_history(model):
    model.lock, model.last = threading.Lock(), [model[0](batch())]
    return model


@pytest.mark.parametrize(
    "dress",
    [
        nn.DataParallel,
        lambda model: torch.compile(model, backend="eager"),
        compiled_forward,
        compiled_in_place,
        compiled_child,
        with_a_lock_and_a_history,
    ],
)
def test_wrappers_change_nothing_in_the_report_and_the_audit_nothing_in_them(dress):
    model = mlp()
    model[2].eval()
    model[0].weight.data *= 2e5
    model[1].running_var *= 4e10
    plain = mp.audit(model, batch(), precision="fp16")
    model = dress(model)
    before = snapshot(model)
    report = mp.audit(model, batch(), precision="fp16")
    assert snapshot(model) == before
    assert report.layers == plain.layers
    assert report.keep_fp32 == plain.keep_fp32 == ["0"]


def test_a_run_in_training_is_audited_from_its_masters_and_goes_on_as_if_it_had_not_been():
    def train(audits):
        torch.manual_seed(0)
        model = mlp()
        opt = mp.wrap(model, torch.optim.Adam(model.parameters()), precision="bf16", fused=False)
        for _ in range(2):
            model(batch()).square().mean().backward()
            if audits:
                exported, before = mp.cast(copy.deepcopy(model), "fp32"), snapshot(model)
                exported.load_state_dict(opt.masters(), strict=False)
                report = mp.audit(model, batch(), precision="fp16")
                assert snapshot(model) == before
                assert report.drift == pytest.approx(true_drift(exported, batch(), "fp16"), rel=1e-4)
                assert report.notes == []
            opt.step()
            opt.zero_grad()
        return [master.tolist() for master in opt.masters().values()]

    assert train(audits=True) == train(audits=False)


@pytest.mark.parametrize("narrow", [lambda model: mp.cast(model, "fp16"), nn.Module.half])
def test_a_model_in_16_bits_is_compared_with_itself_widened(narrow):
    model = narrow(mlp())
    before = snapshot(model)
    report = mp.audit(model, batch().half(), precision="fp16")
    assert snapshot(model) == before
    assert 1e-5 < report.drift < 1e-2
    assert "already in 16 bits" in str(report)


def test_a_pass_that_draws_numbers_and_edits_its_inputs_and_itself_leaves_no_trace():
    def forward(m, x, ids):
        m.calls += 1
        noise = torch.rand(16) + random.random() + np.random.rand()
        return m.head(x.mul_(2) + m.table(ids) + noise * m.calls)

    model = Net(forward, table=nn.Embedding(16, 16, max_norm=1), head=linear(), calls=nn.Buffer(torch.zeros(())))
    model.head.weight = model.table.weight
    x = batch(16).requires_grad_() * 1
    before = snapshot(model)
    assert mp.audit(model, x, torch.arange(16), precision="fp16").drift < 2e-3
    assert snapshot(model) == before
    assert torch.equal(x, batch(16))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_do_not_reach_the_passes(context):
    model = mlp()
    with context():
        report = mp.audit(model, batch(), precision="fp16")
    assert report.drift == pytest.approx(true_drift(model, batch(), "fp16"), rel=1e-4)


def test_a_closure_over_the_original_is_refused_before_it_changes_it():
    model = mlp()
    original = model.forward
    model.forward = lambda x: original(x)
    before = snapshot(model)
    with pytest.raises(ConfigError, match="still uses the original's tensors"):
        mp.audit(model, batch(), precision="fp16")
    assert snapshot(model) == before


# Inputs and outputs.


def test_a_dict_is_an_argument_or_the_keywords_and_outputs_may_nest():
    model, x = linear(), batch()
    whole = Net(lambda m, given: {"ids": given["x"].argmax(1), "y": [None, m.fc(given["x"])]}, fc=model)
    keywords = Net(lambda m, *, x: m.fc(x), fc=model)
    for each in (whole, keywords):
        assert mp.audit(each, {"x": x}, precision="fp16").drift == pytest.approx(true_drift(model, x, "fp16"), 1e-4)


@pytest.mark.usefixtures("none_is_small")
def test_a_language_model_takes_a_dict_and_returns_a_model_output_with_a_cache():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))
    model.transformer.h[1].mlp.c_proj.bias.data[3] = 6e4
    model.transformer.h[0].mlp.c_proj.bias.data[3] = 6e4
    ids = torch.randint(32, (4, 12))
    report = mp.audit(model, {"input_ids": ids, "labels": ids}, precision="fp16")
    assert overflowed(report) == ["transformer.h.1"]
    assert len(report.keep_fp32) == 1
    expected = model.eval()(ids).logits
    found = mp.cast(model, Policy("fp16", keep_fp32=report.keep_fp32))(ids).logits
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert report.mended.agreement == (found.argmax(-1) == expected.argmax(-1)).double().mean()


def test_inputs_may_be_sparse_and_hold_objects_with_a_history_or_that_cannot_be_copied():
    def forward(m, graph, cache, lock):
        cache.past.append(m.fc(cache.past[-1]))
        return torch.sparse.mm(graph, cache.past[-1])

    cache = types.SimpleNamespace(past=[linear()(batch())])
    report = mp.audit(Net(forward, fc=linear()), torch.eye(64).to_sparse(), cache, threading.Lock(), precision="fp16")
    assert 0 < report.drift < 1e-3
    assert len(cache.past) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused():
    with pytest.raises(ConfigError, match="TorchScript"):
        mp.audit(torch.jit.script(linear()), batch(), precision="fp16")


def test_a_model_under_ddp_is_audited_without_its_wrapper(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(chain())
        before = snapshot(model)
        assert mp.audit(model, batch(), precision="fp16").keep_fp32 == ["1", "3"]
        assert snapshot(model) == before
    finally:
        torch.distributed.destroy_process_group()


def test_integer_outputs_drift_by_the_share_that_differ():
    model, x = Net(lambda m, x: m.fc(x).argmax(1), fc=linear()), batch(2048)
    differ = (model(x) != mp.cast(copy.deepcopy(model), "bf16")(x)).double().mean()
    assert mp.audit(model, x, precision="bf16").drift == differ > 0


def test_recurrent_and_normalised_weights_are_copied():
    with pytest.warns(FutureWarning):
        old = nn.utils.weight_norm(linear())
    model = nn.Sequential(old, nn.utils.parametrizations.spectral_norm(linear()), nn.GRU(16, 16))
    before = snapshot(model)
    assert 0 < mp.audit(model, batch(8), precision="fp16").drift < 0.01
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (len, {}, "expected a torch.nn.Module"),
        (nn.Linear(16, 2), {"precision": "fp8"}, "fp8"),
        (nn.Linear(16, 2), {"tolerance": 0}, "tolerance: expected a positive number"),
        (nn.Linear(3, 2), {}, "fails on these inputs in fp32.*shapes cannot be multiplied"),
        (nn.LazyLinear(2), {}, "has no shape yet"),
        (nn.Linear(16, 2, device="meta"), {}, "meta"),
        (Net(lambda _, x: "positive"), {}, "holds no tensor"),
        (Net(lambda _, x: x * math.nan), {}, "NaN in fp32 too"),
    ],
)
def test_what_cannot_be_audited_is_refused(model, options, message):
    with pytest.raises(ConfigError, match=message):
        mp.audit(model, batch(), **{"precision": "fp16"} | options)


def test_the_example_audits_a_hugging_face_model_and_mends_an_overflow(tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import DistilBertConfig, DistilBertForSequenceClassification, PreTrainedTokenizerFast

    words = ["pad", "unknown", "the", "that", "I", "it", "and", "."]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="pad").save_pretrained(tmp_path)
    config = DistilBertConfig(vocab_size=8, dim=16, hidden_dim=32, n_layers=1, n_heads=2, max_position_embeddings=32)
    DistilBertForSequenceClassification(config).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["audit_models.py", "--model", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "audit_models.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert re.findall(r"Is it safe\? (\w+)", output) == ["Yes", "No"]
    assert "keep_fp32=['dollars']" in output
    fp32, fp16, mended = map(float, re.findall(r"First price, \w+: (\S+)", output))
    assert not math.isfinite(fp16)
    assert mended == pytest.approx(fp32, rel=1e-3)

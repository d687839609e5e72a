"""`opt.diagnose` against gradients that plain PyTorch computes, and against runs that were never diagnosed."""

import copy
import random
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import mpcore.torch as mp
from mpcore import ConfigError, LossScale, Policy, StalledError
from tests.on_torch import ranks

POLICIES = [
    Policy("fp16"),
    Policy("bf16"),
    Policy("fp32"),
    Policy("fp16", master="copy"),
    Policy("bf16", master="split"),
    Policy("fp16", master="stochastic"),
]
every_policy = pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: f"{policy.dtype}-{policy.master}")
both_masters = pytest.mark.parametrize("master", ["param", "copy"])
X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(24).reshape(2, 12) % 7


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Apply(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def wrapped(model, precision):
    return mp.wrap(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), precision=precision, fused=False)


def loss_of(model, x=X):
    return (model(x) - 1).square().mean()


def diagnosed(model, precision, factor=1.0, x=X):
    return wrapped(model, precision).diagnose(lambda: factor * loss_of(model, x))


def chain(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 2))


def overflowing():
    model = chain(nn.Linear(8, 8), nn.LayerNorm(8))
    model[0].weight.data *= 10
    model[1].weight.data *= 5e4
    return model


def stateful():
    """Its forward pass edits buffers, a weight and an attribute, and draws from three generators."""

    def forward(self, x):
        self.calls += 1
        return x + self.table(IDS[0, :1]) * random.random() * np.random.rand()

    table = nn.Embedding(7, 8, max_norm=1.0)
    return chain(nn.BatchNorm1d(8), nn.Dropout(0.5), Apply(forward, calls=0, table=table), nn.Tanh())


def run(policy, interlude):
    """Three steps of two micro-batches, with `interlude` at every point between. Returns all that they leave."""
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    model, seen = stateful(), []
    opt = wrapped(model, policy)
    model[0].weight.register_hook(lambda grad: seen.append(grad.clone()))
    for step in range(3):
        opt.scale(loss_of(model) / 64).backward()
        loss = opt.scale(loss_of(model, 2 * X) / 64)
        if step < 2:
            interlude(model, opt)
        loss.backward()
        opt.step()
        if not step:
            interlude(model, opt)
        opt.zero_grad()
    assert opt.stats.steps == 3
    hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks), len(vars(m))) for m in model.modules()]
    return model.state_dict(), ranks.everything(opt), seen, hooks, model[3].calls, torch.rand(1), random.random()


@every_policy
def test_a_run_goes_on_bit_for_bit_after_a_diagnosis_and_after_an_exception_in_one(policy):
    def interlude(model, opt):
        losses = []

        def fails_in_16_bits():
            losses.append(loss_of(model))
            return losses[-1] if len(losses) < 3 else 1 / 0

        assert opt.diagnose(lambda: opt.zero_grad() or loss_of(model)).safe
        with pytest.raises(ZeroDivisionError):
            opt.diagnose(fails_in_16_bits)

    ranks.assert_equal(run(policy, interlude), run(policy, lambda *_: None))


def in_as_fp32(model, opt):
    with opt.as_fp32():
        opt.diagnose(lambda: loss_of(model))


def with_an_old_loss(model, opt):
    with torch.random.fork_rng():
        old = model[0](X).sum()
    opt.diagnose(lambda: old)


REFUSED = {
    "found None": lambda model, opt: loss_of(model) and None,
    "found a 'float'": lambda model, opt: loss_of(model).item(),
    r"shape \(16, 2\)": lambda model, opt: model(X),
    "no graph": lambda model, opt: loss_of(model).detach(),
    "no parameter": lambda model, opt: torch.ones(2, requires_grad=True).sum(),
    "calls backward": lambda model, opt: opt.scale(loss_of(model)).backward(),
    "steps an optimizer": lambda model, opt: opt.step(),
    "scaled loss": lambda model, opt: opt.scale(loss_of(model)) / 2,
    "changes in fp32 too": lambda model, opt, rng=random.Random(0): loss_of(model) * rng.random(),  # noqa: B008
}


@pytest.mark.parametrize("policy", [Policy("fp16"), Policy("bf16", master="split")], ids=["fp16", "split"])
def test_what_is_no_loss_is_refused_and_changes_nothing(policy):
    def interlude(model, opt):
        for message, closure in REFUSED.items():
            with pytest.raises(ConfigError, match=message):
                opt.diagnose(lambda closure=closure: closure(model, opt))
        for message, call in {"inside as_fp32": in_as_fp32, "computed earlier": with_an_old_loss}.items():
            with pytest.raises(ConfigError, match=message):
                call(model, opt)
        with pytest.raises(ConfigError, match="expected a function"):
            opt.diagnose(X)

    ranks.assert_equal(run(policy, interlude), run(policy, lambda *_: None))


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.0), (torch.float16, 2e-6)])
def test_errors_and_underflow_are_those_of_plain_autocast(dtype, factor):
    model, gradients = chain(nn.Dropout(0.3), nn.Tanh()), []
    for enabled in (False, True):
        with torch.random.fork_rng(), torch.autocast("cpu", dtype, enabled=enabled):
            output = model(X).float()
        gradients.append(torch.autograd.grad(factor * (output - 1).square().mean(), list(model.parameters())))
    report = diagnosed(model, Policy(dtype, loss_scale=None), factor)
    for (name, _), wide, narrow in zip(model.named_parameters(), *gradients, strict=True):
        assert report.errors[name] == pytest.approx(float((wide - narrow).norm() / wide.norm()), rel=1e-3)
        assert report.underflow[name] == pytest.approx(float(((narrow == 0) & (wide != 0)).float().mean()))
    assert any(report.underflow.values()) == (dtype is torch.float16)


@both_masters
def test_an_overflow_is_found_and_the_globs_mend_a_real_run(master):
    report = diagnosed(overflowing(), Policy("fp16", master=master, keep_fp32=["3.bias"]))
    assert (report.safe, report.origin, report.keep_fp32) == (False, "1", ["3.bias", "1"])
    assert "In fp32 it is finite" in str(report)
    assert str(report).endswith("keep_fp32=['3.bias', '1']")
    opt = wrapped(model := overflowing(), Policy("fp16", master=master, keep_fp32=report.keep_fp32))
    assert opt.diagnose(lambda: loss_of(model)).safe
    opt.scale(loss_of(model) / 64).backward()
    opt.step()
    assert opt.stats.steps == 1


def test_an_overflow_that_the_model_hides_or_that_raises_is_found():
    model = overflowing()
    model.insert(2, Apply(lambda _, x: x.clamp(-6e4, 6e4)))
    assert diagnosed(model, "fp16").origin == "1"
    report = diagnosed(chain(Apply(lambda _, x: x.masked_fill(X > 1, -1e9).softmax(1))), "fp16")
    assert (report.safe, report.origin, report.keep_fp32) == (False, "1", ["1"])


def test_the_infinities_of_a_mask_are_no_fault():
    report = diagnosed(chain(Apply(lambda _, x: x.masked_fill(X > 1, -torch.inf)), nn.Softmax(1)), "fp16")
    assert (report.safe, report.origin) == (True, None)


def test_the_report_says_when_fp32_fails_too():
    bad_data = diagnosed(chain(), "bf16", x=X / 0)
    bad_derivative = diagnosed(chain(Apply(lambda _, x: (x * 0).sqrt()), nn.Tanh()), "fp16")
    for report, where in (bad_data, "output of '0'"), (bad_derivative, "gradient of '1'"):
        assert (report.safe, report.origin, report.keep_fp32) == (False, where[-2], [])
        assert f"{where}. fp32 fails there too" in str(report)


def test_a_scale_that_the_scaler_will_lower_is_no_fault_and_a_static_one_is():
    opt = wrapped(model := chain(nn.Tanh()), "fp16")
    report = opt.diagnose(lambda: 300 * loss_of(model))
    assert (report.safe, report.origin, report.keep_fp32, opt.stats.scale) == (True, None, [], 65536)
    twin = copy.deepcopy(model)
    while not opt.stats.steps:
        opt.zero_grad()
        opt.scale(300 * loss_of(model)).backward()
        opt.step()
    assert opt.stats.skips > 2
    assert f"lower it to {opt.stats.scale:g}," in str(report)
    report = diagnosed(twin, Policy("fp16", loss_scale=65536), 300)
    assert (report.safe, report.origin) == (False, "2")
    assert f"A loss scale of {opt.stats.scale:g} mends it" in str(report)


def test_a_gradient_that_overflows_even_unscaled_is_blamed_if_it_starves_the_rest():
    spike = Apply(lambda _, x: x.detach() + (x - x.detach()) * 1e-4 * 1e-4 * 1e4 * 1e4)
    report = diagnosed(chain(spike), "fp16")
    assert (report.safe, report.origin, report.keep_fp32) == (False, "1", ["1"])


def test_gradients_that_vanish_are_not_safe_however_small_they_are_beside_the_rest():
    model = Apply(lambda m, x: m.main(x).float() + 1e-14 * m.side(x).float(), main=chain(), side=nn.Linear(8, 2))
    report = diagnosed(model, "fp16")
    assert (report.safe, report.origin, report.keep_fp32) == (False, None, ["side"])
    assert report.underflow["side.weight"] == report.errors["side.bias"] == 1


@both_masters
def test_digits_that_bf16_loses_are_found(master):
    model = chain(nn.Linear(8, 8), nn.LayerNorm(8))
    model[1].bias.data += 1000
    report = diagnosed(model, Policy("bf16", master=master))
    assert (report.safe, report.origin, report.keep_fp32) == (False, None, ["1"])


def test_no_globs_are_given_where_none_mend():
    report = diagnosed(Apply(lambda m, x: (m.fc(x) @ x.T).softmax(1), fc=nn.Linear(8, 8)), "fp16", x=300 * X)
    assert (report.safe, report.origin, report.keep_fp32) == (False, "", [])


def test_share_counts_what_really_ran_in_16_bits():
    assert diagnosed(chain(), Policy("bf16", keep_fp32=["1"])).share == 64 / 80
    assert diagnosed(chain(), "fp32").share == 0


def test_the_fp32_pass_is_fp32_inside_the_users_own_autocast_and_with_their_own_generator():
    opt, generator = wrapped(model := overflowing(), "fp16"), torch.Generator()
    state = generator.get_state()

    def closure():
        with torch.autocast("cpu", torch.float16):
            return loss_of(model, torch.randn(16, 8, generator=generator).half())

    assert opt.diagnose(closure).keep_fp32 == ["1"]
    assert torch.equal(generator.get_state(), state)
    assert not torch.is_autocast_enabled("cpu")


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2, n_positions=12))
    return model, lambda: model(IDS, labels=IDS).loss


def bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 16, "max_position_embeddings": 12}
    model = BertForMaskedLM(BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))
    return model, lambda: model(IDS, attention_mask=IDS < 6, labels=IDS).loss


def resnet():
    def normed(**options):
        return nn.Sequential(nn.Conv2d(32, 32, **options), nn.BatchNorm2d(32))

    # The first norm's gain comes just before another norm, so its gradient is zero but for `eps`.
    body = nn.Sequential(normed(kernel_size=1), nn.ReLU(), normed(kernel_size=3, padding=1, groups=32))
    model = nn.Sequential(Apply(lambda m, x: (x + m.body(x)).relu().mean((2, 3)), body=body), nn.Linear(32, 7))
    images = torch.randn(4, 32, 3, 3)
    return model, lambda: functional.cross_entropy(model(images), IDS[0, :4])


def lstm():
    parts = {"table": nn.Embedding(7, 8, sparse=True), "rnn": nn.LSTM(8, 8, 2, dropout=0.2), "head": nn.Linear(8, 7)}
    model = Apply(lambda m, x: m.head(m.rnn(m.table(x))[0]), **parts)
    return model, lambda: functional.cross_entropy(model(IDS).flatten(0, 1), IDS.flatten())


@pytest.mark.parametrize("policy", [Policy("fp16"), Policy("bf16", master="copy")], ids=["fp16", "bf16"])
@pytest.mark.parametrize("make", [gpt2, bert, resnet, lstm])
def test_healthy_architectures_are_safe(make, policy):
    model, closure = make()
    report = wrapped(model, policy).diagnose(closure)
    assert (report.safe, report.origin, report.keep_fp32) == (True, None, [])
    assert report.errors.keys() == dict(model.named_parameters()).keys()
    assert max(report.errors.values()) < 0.3


@both_masters
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_compiling_and_idle_parameters_change_nothing_in_the_report(master, reentrant):
    def report(call, dress):
        torch.manual_seed(0)
        parts = {"body": overflowing().append(nn.Dropout(0.2)), "frozen": nn.Linear(8, 8).requires_grad_(False)}
        model = Apply(lambda m, x: call(m.body, m.frozen(x)), **parts, unused=nn.Linear(1, 1))
        opt, x = wrapped(model, Policy("fp16", master=master)), X.clone().requires_grad_()
        dressed = dress(model)
        found = opt.diagnose(lambda: loss_of(dressed, x))
        assert x.grad is None
        assert all(name.startswith("body.") for name in found.errors)
        return found

    def compiled(model):
        model.body.compile(backend="eager")
        return torch.compile(model, backend="eager")

    found = report(lambda body, x: checkpoint(body, x, use_reentrant=reentrant), compiled)
    assert found == report(lambda body, x: body(x), lambda model: model)
    assert found.keep_fp32 == ["body.1"]


@both_masters
def test_another_optimizers_model_in_the_closure_is_left_as_it_was(master):
    def trained(diagnose):
        torch.manual_seed(0)
        policy = Policy("fp16", master=master, loss_scale=LossScale(init_scale=256))
        maker, critic = nn.Linear(8, 8), chain(nn.BatchNorm1d(8))
        opts = wrapped(maker, policy), wrapped(critic, policy)
        opts[1].scale(loss_of(critic)).backward()
        if diagnose:
            report = opts[0].diagnose(lambda: loss_of(critic, maker(X)))
            assert report.safe
            assert report.errors.keys() == {"weight", "bias"}
            assert "asks for 16 bits" not in str(report)
        opts[1].scale(loss_of(critic, -X)).backward()
        opts[1].step()
        return critic.state_dict(), list(map(ranks.everything, opts))

    ranks.assert_equal(trained(True), trained(False))


def on_one_of_two_ranks():
    from torch.distributed.fsdp import fully_shard

    def trained(master, diagnose):
        model = ranks.Net().insert(1, nn.BatchNorm1d(5))
        opt = wrapped(model, Policy("bf16", master=master))
        ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        for step in range(3):
            if diagnose:
                assert opt.diagnose(lambda: loss_of(ddp, ranks.batch(9))).safe
            ranks.train(ddp, opt, [step])
        return model.state_dict(), ranks.everything(opt)

    for master in ("param", "split"):
        ranks.assert_equal(trained(master, torch.distributed.get_rank() == 0), trained(master, False))
    opt = wrapped(model := fully_shard(ranks.Net()), "bf16")
    with pytest.raises(ConfigError, match="FSDP2"):
        opt.diagnose(lambda: loss_of(model, ranks.batch(0)))


def test_one_rank_of_ddp_may_ask_alone_and_fsdp2_is_refused():
    ranks.launch(2, on_one_of_two_ranks)


def test_a_model_may_run_under_vmap_and_in_a_gradient_penalty():
    opt, x = wrapped(model := chain(nn.Tanh()), Policy("fp16", loss_scale=256)), X.clone().requires_grad_()

    def closure():
        (slopes,) = torch.autograd.grad(opt.scale(torch.vmap(model)(x).sum()), x, create_graph=True)
        return (slopes / opt.stats.scale).square().mean()

    assert opt.diagnose(closure).safe


def test_the_example_mends_a_t5_and_plots_it(tmp_path, monkeypatch, capsys):
    import transformers

    class Tokenizer:
        pad_token_id = 0

        def __call__(self, *_, **__):
            return transformers.BatchEncoding({"input_ids": IDS, "labels": IDS[:, :4].clone()})

    sizes = {"vocab_size": 8, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    model.get_submodule(name := "encoder.block.0.layer.1.DenseReluDense.wo").weight.data *= 1e5
    monkeypatch.setattr(transformers.AutoModelForSeq2SeqLM, "from_pretrained", lambda *_, **__: model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: Tokenizer())
    monkeypatch.setattr(sys, "argv", ["example", "--plot", str(tmp_path / "plot.png")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/diagnose_t5.py"), run_name="__main__")
    before, _, after = capsys.readouterr().out.partition(f"keep_fp32={[name]}")
    assert "not safe" in before
    assert "fp32: safe" in after
    assert (tmp_path / "plot.png").stat().st_size


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("evil\x1b[2J\n", overflowing())
    report = diagnosed(model, "fp16")
    assert report.keep_fp32 == [report.origin] == ["evil\x1b[2J\n.1"]
    assert "\x1b" not in str(report)


def test_a_stall_points_to_diagnose():
    opt = wrapped(model := overflowing(), Policy("fp16", loss_scale=LossScale(max_skips=1)))
    opt.scale(loss_of(model)).backward()
    with pytest.raises(StalledError, match=r"opt\.diagnose\(closure\)"):
        opt.step()
    assert opt.diagnose(lambda: loss_of(model)).origin == "1"

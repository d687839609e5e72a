"""Real architectures at tiny sizes: each follows its fp32 run, and resumes bit for bit."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

import mpcore
import mpcore.torch as mp
from tests.contract import fixed
from tests.on_torch.driver import BOTH_MASTERS

pytestmark = BOTH_MASTERS

IDS = torch.arange(24).reshape(2, 12) % 7


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, eos_token_id=None, **options))


def checkpointed(reentrant):
    model = llama(tie_word_embeddings=True, attention_dropout=0.1, use_cache=False)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    return model


def lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(llama().bfloat16(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def convnet():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(16, 3)
    )


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(7, 8), nn.LSTM(8, 8, 2, batch_first=True), nn.Linear(8, 7)

    def forward(self, ids):
        return self.head(self.lstm(self.embedding(ids))[0])


def language_loss(model):
    return model(input_ids=IDS, labels=IDS).loss


MODELS = {
    "llama": (lambda: checkpointed(False), language_loss),
    "llama-reentrant": (lambda: checkpointed(True), language_loss),
    "lora": (lora, language_loss),
    "convnet": (
        convnet,
        lambda model: functional.cross_entropy(model(torch.arange(48.0).sin().reshape(3, 1, 4, 4)), torch.arange(3)),
    ),
    "lstm": (Tagger, lambda model: functional.cross_entropy(model(IDS).mT, IDS)),
}


def train(model, opt, loss_of, steps):
    losses = []
    for _ in range(steps):
        loss = loss_of(model)
        opt.scale(loss).backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "precision", [fixed(256), "bf16", mpcore.Policy("bf16", master="param")], ids=["fp16", "bf16", "param"]
)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_follows_its_fp32_run_and_resumes_exactly(name, precision, path):
    make, loss_of = MODELS[name]

    def start(seed):
        torch.manual_seed(seed)
        model = make()
        return model, optim.AdamW(model.parameters(), lr=0.01)

    model, plain = start(0)
    model.float()
    plain.scale = lambda loss: loss
    expected = train(model, plain, loss_of, 8)

    model, plain = start(0)
    opt = mp.wrap(model, plain, precision=precision)
    losses = train(model, opt, loss_of, 4)
    mp.save(path, model, opt)
    losses += train(model, opt, loss_of, 4)
    assert opt.stats.path == "numba"
    assert losses == pytest.approx(expected, abs=0.1 * (expected[0] - expected[-1]))

    other, plain = start(1)
    resumed = mp.wrap(other, plain, precision=precision)
    mp.load(path, other, resumed)
    assert train(other, resumed, loss_of, 4) == losses[4:]
    torch.testing.assert_close(
        (other.state_dict(), dict(resumed.masters())), (model.state_dict(), dict(opt.masters())), rtol=0, atol=0
    )


@pytest.mark.parametrize("precision", [fixed(256), "bf16"], ids=["fp16", "bf16"])
def test_llama_generates_what_it_learned(precision, master):
    torch.manual_seed(0)
    model = llama()
    opt = mp.wrap(model, optim.AdamW(model.parameters(), lr=0.02), precision=precision, clip_norm=1)
    train(model, opt, language_loss, 30)
    assert model.eval().generate(IDS[:1, :3], max_new_tokens=9, do_sample=False).tolist() == IDS[:1].tolist()
    assert (model.lm_head.weight.element_size(), model.model.norm.weight.dtype) == (
        2 if master == "copy" else 4,
        torch.float32,
    )


def test_a_frozen_base_is_not_touched(master):
    model = lora().float()
    before = copy.deepcopy({name: p for name, p in model.named_parameters() if not p.requires_grad})
    opt = mp.wrap(model, optim.AdamW(model.parameters()), precision="bf16")
    train(model, opt, language_loss, 2)
    torch.testing.assert_close({name: model.get_parameter(name) for name in before}, before, rtol=0, atol=0)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {
        torch.bfloat16 if master == "copy" else torch.float32
    }


@pytest.mark.parametrize("together", [False, True])
def test_a_gan_has_two_scalers_and_one_file(together, path):
    def start(seed):
        torch.manual_seed(seed)
        critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 8)), nn.LeakyReLU(), nn.Linear(8, 1))
        nets = nn.ModuleDict({"g": nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)), "d": critic})
        return nets, [
            mp.wrap(nets if together else net, optim.Adam(net.parameters(), lr=0.02), precision=fixed(scale))
            for net, scale in zip(nets.values(), (2**19, 256), strict=True)
        ]

    def play(nets, opts, steps):
        for _ in range(steps):
            fake = nets["g"](torch.randn(16, 3))
            losses = [
                lambda fake=fake: functional.softplus(-nets["d"](fake)).mean(),
                lambda fake=fake: (
                    functional.softplus(nets["d"](fake.detach())) + functional.softplus(-nets["d"](torch.ones(16, 2)))
                ).mean(),
            ]
            for opt, loss in zip(opts, losses, strict=True):
                opt.zero_grad()
                opt.scale(loss()).backward()
                opt.step()
        assert fake.dtype is torch.float32
        return [(dict(opt.masters()), opt.stats.scale, opt.stats.steps) for opt in opts]

    nets, opts = start(0)
    play(nets, opts, 8)
    mp.save(path, nets, opts)
    expected = play(nets, opts, 4)
    assert opts[0].stats.skips > 0 == opts[1].stats.skips
    nets, opts = start(1)
    mp.load(path, nets, opts[::-1])
    torch.testing.assert_close(play(nets, opts, 4), expected, rtol=0, atol=0)


def test_an_ema_of_the_masters_moves_and_an_export_is_exact():
    model = llama(tie_word_embeddings=True)
    opt = mp.wrap(model, optim.AdamW(model.parameters(), lr=1e-5), precision="bf16")
    start, ema = dict(opt.masters()), dict(opt.masters())
    train(model, opt, language_loss, 1)
    for name, master in opt.masters().items():
        ema[name].lerp_(master, 0.5)
        torch.testing.assert_close((ema[name] - start[name]).abs().max().item(), 5e-6, rtol=0.05, atol=0)
    with pytest.raises(TypeError):
        opt.masters()["lm_head.weight"] = None

    exported = mp.cast(copy.deepcopy(model), "fp32")
    exported.load_state_dict(opt.masters(), strict=False)
    torch.testing.assert_close(dict(exported.named_parameters()), dict(opt.masters()), rtol=0, atol=0)

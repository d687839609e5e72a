"""Under the default policy, outputs and gradients are those of `torch.autocast` and a GradScaler, bit for bit."""

import copy
import dataclasses
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn, optim
from torch.nn.utils import parametrizations

import mpcore
import mpcore.torch as mp
from mpcore.torch._base.tensors import DTYPES, map_tensors
from tests.on_torch.ranks import assert_equal
from tests.on_torch.test_forward import LAYERS, X, mlp, wrapped
from tests.on_torch.test_models import IDS, checkpointed, convnet, lora

SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {"input_ids": IDS, "labels": IDS}


def hugging_face(name, config, **options):
    return lambda: getattr(transformers, name)(getattr(transformers, f"{config}Config")(**options))


class Cell(nn.GRUCell):
    """Uses each weight at every time step."""

    def forward(self, x):
        state = None
        for step in x.unbind(1) * 10:
            state = super().forward(step, state)
        return state


MODELS = {
    **{name: (make, inputs, {}) for name, (make, *inputs) in LAYERS.items()},
    "rnn": (lambda: nn.RNN(6, 3, 2, bidirectional=True), [X], {}),
    "time steps": (lambda: Cell(6, 32), [X], {}),
    "attention": (lambda: nn.MultiheadAttention(6, 2), [X, X, X], {}),
    "orthogonal": (lambda: parametrizations.weight_norm(nn.Linear(6, 3)), [X], {}),
    "convnet": (convnet, [X.reshape(3, 1, 4, 4)], {}),
    "llama": (lambda: checkpointed(False), [], TEXT),
    "llama-reentrant": (lambda: checkpointed(True), [], TEXT),
    "lora": (lora, [], TEXT),
    "bert": (hugging_face("BertForMaskedLM", "Bert", **SIZES), [], TEXT),
    "gpt2": (hugging_face("GPT2LMHeadModel", "GPT2", vocab_size=16, n_embd=16, n_layer=1, n_head=2), [], TEXT),
    "t5": (
        hugging_face(
            "T5ForConditionalGeneration",
            "T5",
            vocab_size=16,
            d_model=8,
            d_kv=4,
            d_ff=8,
            num_layers=1,
            decoder_start_token_id=0,
        ),
        [],
        TEXT,
    ),
    "vit": (hugging_face("ViTModel", "ViT", **SIZES, image_size=4, patch_size=2), [X.reshape(1, 3, 4, 4)], {}),
}


def first_tensor(output):
    return output.float() if isinstance(output, torch.Tensor) else first_tensor(output[0])


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize(("precision", "size"), [("fp16", 2**-6), ("fp16", 2**-18), ("bf16", 1e-20)])
@pytest.mark.parametrize("name", MODELS)
def test_two_micro_batches_give_autocasts_bits(name, precision, size):
    make, args, options = MODELS[name]

    def run(stock):
        torch.manual_seed(0)
        model, scaler, outputs = make(), torch.amp.GradScaler("cpu", enabled=precision == "fp16"), []
        opt = optim.SGD(model.parameters())
        opt = opt if stock else mp.wrap(model, opt, precision=precision)
        for _ in range(2):
            with torch.autocast("cpu", DTYPES[precision]) if stock else torch.enable_grad():
                outputs.append(first_tensor(model(*args, **options)))
            (scaler if stock else opt).scale(size * outputs[-1].square().mean()).backward()
        scaler.unscale_(opt) if stock else None
        return outputs, {name: p.grad for name, p in model.named_parameters()}, dict(model.named_buffers())

    expected = run(stock=True)
    assert any(gradient.any() for gradient in expected[1].values() if gradient is not None)
    assert_equal(run(stock=False), expected)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_layers_that_autocast_cannot_run_on_a_cpu_run_too(precision):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.dense, self.both = nn.LSTM(6, 6), nn.Linear(6, 6), nn.Bilinear(6, 6, 2)
            self.norm = nn.LayerNorm(2).requires_grad_(False)

        def forward(self, x):
            return self.norm(self.both(self.dense(self.lstm(x)[0]), x))

    model = Odd()
    expected = model(X)
    model.norm.to(DTYPES[precision])
    torch.testing.assert_close(wrapped(model, precision)(X), expected, rtol=0, atol=0.05)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gain = mlp(), 1.0

    def forward(self, x: torch.Tensor, twice: bool = False) -> torch.Tensor:
        return self.body(x) @ self.body[3].weight * (2.0 if twice else self.gain)


def under_autocast(function, *args):
    with torch.autocast("cpu", torch.bfloat16):
        return map_tensors(torch.Tensor.float, function(*args))


ROWS = X.reshape(-1, 4)


@pytest.mark.parametrize(
    "call", [lambda m: m.forward(ROWS), lambda m: m.body(ROWS), lambda m: m.body[0](ROWS), lambda m: m(x=ROWS)]
)
def test_any_way_in_autocasts_and_gives_fp32(call):
    model = wrapped(Net(), "bf16")
    assert_equal(call(model), under_autocast(call, Net()))
    with torch.autocast("cpu", enabled=False):
        assert_equal(call(model), call(Net()))


def test_inside_the_users_own_autocast_a_part_returns_what_it_does_there():
    with torch.autocast("cpu", torch.bfloat16):
        assert wrapped(Net(), "bf16").body(ROWS).dtype is torch.bfloat16


def test_a_step_inside_the_users_autocast_block_is_seen_by_the_next_forward_pass():
    model = Net()
    opt = mp.wrap(model, optim.SGD(model.parameters(), lr=0.1), precision="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        model(ROWS).square().mean().backward()
        opt.step()
        inside = model(ROWS)
    assert_equal(inside, model(ROWS))


def test_nothing_hangs_on_an_fp32_parameter_or_its_module():
    model = Net()
    opt = mp.wrap(model, optim.SGD(model.parameters()), precision="fp16")
    opt.scale(model(ROWS).mean()).backward()
    opt.step()
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks or vars(p) for p in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks or m._load_state_dict_pre_hooks for m in model.modules())


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_itself_and_is_freed_without_a_collection(clone):
    other = clone(wrapped(Net(), "bf16"))
    other.gain = 2.0
    assert_equal(other(ROWS), under_autocast(Net(), ROWS, True))
    reference, forward = weakref.ref(other), other.forward
    gc.disable()
    try:
        del other
        assert reference() is None
    finally:
        gc.enable()
    with pytest.raises(mpcore.ConfigError, match="Keep the model"):
        forward(ROWS)


def test_classes_that_copy_themselves_autocast_in_their_copies():
    for model in (parametrizations.weight_norm(nn.Linear(4, 2)), torch.fx.symbolic_trace(mlp())):
        expected = under_autocast(model, ROWS)
        clone = copy.deepcopy if isinstance(model, nn.Linear) else lambda x: pickle.loads(pickle.dumps(x))
        assert_equal(clone(wrapped(model, "bf16"))(ROWS), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("make", [Net, mlp])
@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torch.export.export(model, (ROWS,)).module(),
        lambda model: torch.export.export(model, (ROWS,), strict=True).module(),
        torch.jit.script,
        lambda model: torch.jit.trace(model, ROWS),
    ],
    ids=["export", "strict", "script", "trace"],
)
def test_a_wrapped_model_exports_as_the_fp32_one(convert, make):
    assert_equal(convert(wrapped(make(), "bf16"))(ROWS), make()(ROWS))


def test_generate_gives_autocasts_tokens():
    torch.manual_seed(0)
    model = MODELS["gpt2"][0]().eval()

    def generate():
        options = {"max_new_tokens": 4, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(IDS[:, :3], attention_mask=torch.ones(2, 3), **options).logits

    expected = under_autocast(generate)
    wrapped(model, "bf16")
    assert_equal(generate(), expected)


@pytest.mark.parametrize("compiled_first", [False, True])
def test_equal_blocks_share_one_graph(compiled_first):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Linear(4, 4)

        def forward(self, x):
            return x + self.body(x)

    torch.compiler.reset()
    model, graphs = nn.Sequential(*(Block() for _ in range(10))), []
    x = ROWS.clone().requires_grad_()
    expected = under_autocast(model, x), under_autocast(model[0], x)
    model = model if compiled_first else wrapped(model, "bf16")

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for block in model:
        block.compile(backend=backend)
    model = wrapped(model, "bf16")
    assert_equal((model(x), model[0](x)), expected)
    assert len(graphs) == 1


def test_no_more_is_kept_for_backward_than_under_autocast():
    def kept(call):
        storages = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: storages.setdefault(x.data_ptr(), x), lambda x: x):
            call()
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    model = Cell(6, 32)
    expected = kept(lambda: under_autocast(model, X))
    assert kept(lambda: wrapped(model, "bf16")(X)) == expected


@dataclasses.dataclass
class Boxed:
    y: torch.Tensor


class Boxing(nn.Linear):
    def forward(self, x):
        return Boxed(super().forward(x) * (2 if self.training else 1))


def test_a_copy_of_a_modules_dict_runs_itself():
    mp.wrap(model := Boxing(2, 2), torch.optim.SGD(model.parameters()), precision="bf16")
    vars(twin := object.__new__(Boxing)).update(vars(model))
    assert torch.equal(twin.eval()(x := torch.ones(2)).y * 2, model(x).y)


@pytest.mark.parametrize("inline", [False, True])
def test_a_model_that_returns_a_dataclass_compiles_as_one_graph(inline):
    mp.wrap(model := Boxing(2, 2), torch.optim.SGD(model.parameters()), precision="bf16")
    graphs = []
    torch.compiler.reset()
    function = (lambda x: model(x)) if inline else model
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert torch.equal(compiled(x := torch.ones(2)).y, model(x).y)
    assert len(graphs) == 1


@pytest.mark.parametrize("policy", ["fp16", mpcore.Policy("bf16", master="split")])
def test_a_compiled_loss_is_one_graph_while_the_scale_moves(policy):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "num_attention_heads": 2}
    model, graphs = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False)), []
    opt = mp.wrap(model, torch.optim.AdamW(model.parameters()), precision=policy)
    torch.compiler.reset()

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def loss(x):
        return opt.scale(model(x, labels=x)["loss"])

    for _ in range(3):
        (loss(torch.arange(4)[None]) * torch.inf).backward()
        opt.step()
    assert (len(graphs), opt.stats.skips) == (1, 3)

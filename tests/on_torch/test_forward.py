"""The forward pass of a model that was wrapped or cast."""

import collections
import copy
import dataclasses
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import mpcore
import mpcore.torch as mp


class Dtypes(TorchDispatchMode):
    """The floating dtypes that reach each operation whose name has `word` in it."""

    def __init__(self, word):
        super().__init__()
        self.word, self.seen = word, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self.word in str(function):
            self.seen.append({x.dtype for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()})
        return function(*args, **(kwargs or {}))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 2))


def wrapped(model, precision):
    mp.wrap(model, torch.optim.SGD(model.parameters()), precision=precision)
    return model


def test_cast_rounds_whatever_the_master():
    assert mp.cast(mlp(), mpcore.Policy("bf16", master="param"))[0].weight.dtype is torch.bfloat16


@pytest.mark.parametrize("master", ["copy", "param"])
def test_products_are_16_bit_but_for_norms_kept_layers_and_outputs(master):
    model = wrapped(mlp(), mpcore.Policy("fp16", master=master, keep_fp32=["2"]))
    with Dtypes("addmm") as products, Dtypes("layer_norm") as norms:
        output = model(torch.ones(3, 4))
    assert products.seen == [{torch.float16}, {torch.float32}, {torch.float16}]
    assert (torch.float32 in norms.seen[0], output.dtype) == (True, torch.float32)
    rounded = torch.float16 if master == "copy" else torch.float32
    assert [layer.weight.dtype for layer in model] == [rounded, torch.float32, torch.float32, rounded]
    part = model[0](torch.ones(4))
    assert (part.dtype, part.tolist()) == (torch.float32, part.half().tolist())
    assert not torch.is_autocast_enabled("cpu")


X = torch.linspace(-1, 1, 48).reshape(2, 4, 6)
LAYERS = {
    "conv": (lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.PReLU(), nn.ConvTranspose1d(4, 2, 2)), X),
    "norms": (
        lambda: nn.Sequential(
            nn.Linear(6, 6),
            nn.GroupNorm(2, 4),
            nn.Linear(6, 6),
            nn.RMSNorm(6),
            nn.Linear(6, 6),
            nn.InstanceNorm1d(4, affine=True),
        ),
        X,
    ),
    "bare norms": (
        lambda: nn.Sequential(
            nn.Linear(6, 6), nn.BatchNorm1d(4, affine=False), nn.InstanceNorm1d(4, track_running_stats=True)
        ),
        X,
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True), X),
    "gru": (lambda: nn.GRU(6, 3), X),
    "cell": (lambda: nn.LSTMCell(6, 3), X[0]),
    "bilinear": (lambda: nn.Bilinear(6, 6, 2), X, X),
    "bag": (lambda: nn.EmbeddingBag(9, 3, mode="sum"), torch.arange(6).reshape(2, 3), None, X[:, 0, :3]),
    "spectral": (lambda: parametrizations.spectral_norm(nn.Linear(6, 3)), X),
    "old spectral": (lambda: nn.utils.spectral_norm(nn.Linear(6, 3)), X),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Conv1d(4, 2, 3)), X),
    "pruned": (lambda: prune.l1_unstructured(nn.Linear(6, 3), "weight", 0.5), X),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("layer", LAYERS)
def test_torchs_layers_run_close_to_fp32(layer, precision, training):
    torch.manual_seed(0)
    make, *inputs = LAYERS[layer]
    model = make().eval()
    with torch.no_grad():
        expected = model(*inputs)
        torch.testing.assert_close(mp.cast(model, precision)(*inputs), expected, rtol=0.05, atol=0.08)
    if training:
        output = model.train()(*inputs)
        (output[0] if isinstance(output, tuple) else output).square().sum().backward()
        assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("state", [None, (torch.ones(1, 2, 4), torch.ones(1, 2, 4))])
def test_an_lstm_takes_packed_sequences_and_fp32_state(state, precision):
    lstm, packed = nn.LSTM(4, 4), rnn.pack_sequence([torch.ones(3, 4), torch.ones(2, 4)])
    expected = lstm(packed, state)
    found = mp.cast(lstm, precision)(packed, state)
    assert isinstance(found[0], rnn.PackedSequence)
    torch.testing.assert_close((found[0].data, found[1]), (expected[0].data, expected[1]), rtol=0, atol=0.02)


class Bag(dict):
    pass


@dataclasses.dataclass(frozen=True)
class Result:
    logits: object
    past_key_values: object


Pair = collections.namedtuple("Pair", "value ids")


class Containers(nn.Linear):
    def forward(self, batch):
        y = super().forward(batch["x"])
        return Bag(result=Result([y], (y,)), pair=Pair(y, batch["ids"]), best=y.max(0), time=batch["time"])


def test_outputs_keep_their_containers_and_inputs_their_values():
    batch = Bag(x=torch.ones(1, 2), ids=torch.tensor(30001), time=torch.tensor(257.0))
    output = mp.cast(Containers(2, 2), "bf16")(batch)
    assert (type(output), type(output["result"]), type(output["pair"])) == (Bag, Result, Pair)
    assert {x.dtype for x in (output["result"].logits[0], output["pair"].value, output["best"].values)} == {
        torch.float32
    }
    assert output["result"].past_key_values[0].dtype is torch.bfloat16
    assert (output["pair"].ids, output["time"]) == (30001, 257)


def test_buffers_stay_fp32_and_a_16_bit_models_norms_become_fp32():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).bfloat16()
    model.register_buffer("positions", torch.arange(512.0))
    mp.cast(model, "bf16")
    assert model.positions[256] != model.positions[257]
    assert model[1].weight.dtype is model[1].running_var.dtype is torch.float32


def test_models_do_not_affect_each_other_and_follow_what_they_load():
    first, second, x = wrapped(mlp(), "fp16"), mp.cast(mlp(), "fp32"), torch.ones(4)
    before = first(x)
    first.load_state_dict({name: value * 2 for name, value in first.state_dict().items()})
    assert not torch.allclose(first(x), before, atol=0.05)
    assert torch.equal(second(x), mlp()(x))
    assert b"mpcore" not in pickle.dumps(mp.cast(first, "fp32"))


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(2, 2)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.router(x).dtype


def test_a_region_where_the_model_turns_autocast_off_stays_off():
    assert wrapped(Guarded(), "bf16")(torch.ones(2)) is torch.float32


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_autocast_does_not_outlive_a_failed_call(error):
    def fail(*_):
        raise error

    model = mlp()
    wrapped(model, mpcore.Policy("bf16", keep_fp32="2"))
    model[2].register_forward_pre_hook(fail)
    with pytest.raises(error):
        model(torch.ones(4))
    assert not torch.is_autocast_enabled("cpu")
    with Dtypes("addmm") as products:
        model[0](torch.ones(3, 4))
    assert products.seen == [{torch.bfloat16}]


def test_copies_replicas_and_threads_autocast_too():
    model, x, found = mlp(), torch.ones(3, 4), []
    opt = mp.wrap(model, torch.optim.SGD(model.parameters()), precision="bf16")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), nn.DataParallel(model)):
        thread = threading.Thread(target=lambda other=other: found.append(other(x).cpu()))
        thread.start()
        thread.join()
    torch.testing.assert_close(found, [model.cpu()(x)] * 3, rtol=0, atol=0.02)
    assert opt.stats.steps == 0


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.layers = kind, mlp()

    def forward(self, x):
        first, norm, kept, last = self.layers
        x = (
            checkpoint(lambda x: norm(first(x)), x, use_reentrant=False)
            if self.kind == "checkpoint"
            else norm(first(x))
        )
        if self.kind == "break":
            torch._dynamo.graph_break()
        return {"y": last(kept(x))}


@pytest.mark.parametrize(
    ("kind", "inside", "compiler"),
    [
        *[(kind, inside, "aot_eager") for kind in ("whole", "checkpoint", "break") for inside in (False, True)],
        ("whole", True, "inductor"),
    ],
)
def test_a_compiled_model_trains_as_the_eager_one(kind, inside, compiler, path):
    def trained(compile):
        model = Net(kind)
        opt = mp.wrap(
            model, torch.optim.SGD(model.parameters(), lr=0.1), precision=mpcore.Policy("bf16", keep_fp32="layers.2")
        )
        call = compile((lambda x: model(x)) if inside else model)
        for _ in range(3):
            output = call(torch.eye(4))["y"]
            output.square().mean().backward()
            opt.step()
            opt.zero_grad()
        mp.save(path, model if inside else call, opt)
        return output, dict(mpcore.Checkpoint.read(path).weights)

    torch._dynamo.reset()
    off = {"backward_pass_autocast": "off"} if torch.__version__ >= "2.9" else {}
    with torch._functorch.config.patch(off):  # Or the kept layer's backward is 16-bit.
        found = trained(lambda x: torch.compile(x, backend=compiler, fullgraph=kind != "break"))
    atol = 0.02 if compiler == "inductor" else 0 if off else 2**-10  # One rounding of that backward, times the rate.
    torch.testing.assert_close(found, trained(lambda x: x), rtol=0, atol=atol)
    assert not torch.is_autocast_enabled("cpu")


class Recomputed(nn.Linear):
    def __init__(self, how):
        super().__init__(3, 3)
        self.router, self.how = nn.Linear(3, 3), how

    def block(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.router(x).sin()

    def forward(self, x):
        return super().forward(self.how(self.block, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_has_the_precision_of_the_first_pass(reentrant):
    def gradients(how):
        torch.manual_seed(0)
        model, x = wrapped(Recomputed(how), "bf16"), torch.randn(3, requires_grad=True)
        (model(x).sum() + how(model.router, x).sum()).backward()  # The second is called from outside the model.
        return x.grad, model.router.weight.grad

    found = gradients(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    torch.testing.assert_close(found, gradients(lambda f, x: f(x)), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_cast_transformer_encoder_takes_a_padding_mask_in_evaluation():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 8, 16), torch.arange(8) >= torch.tensor([[8], [5]])
    assert mp.audit(model, {"src": x, "src_key_padding_mask": padding}, precision="fp16").safe
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        found = mp.cast(model, "fp16")(x, src_key_padding_mask=padding)
    torch.testing.assert_close(found[~padding], expected[~padding], atol=0.01, rtol=0)
    assert mp.cast(model, "fp32").use_nested_tensor


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_may_hold_a_scripted_module():
    model, x = nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Tanh())), torch.randn(2, 4)
    expected = model(x)
    assert mp.audit(model, x, precision="fp16").safe
    torch.testing.assert_close(mp.cast(model, "fp16")(x), expected, atol=0.01, rtol=0)

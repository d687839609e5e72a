"""With 16-bit weights a program is right, or is told the cause and the way out. Any other warning fails a test."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

import mpcore
import mpcore.torch as mp
from mpcore import Policy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = torch.rand(16, 8, generator=torch.Generator().manual_seed(1))
IDS = torch.arange(4096) % 3
SMALL, LARGE = 4096, 4097  # Rows of four elements.


class Layer(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + 1).mul_(2)


def wrapped(model, master="copy", dtype="bf16", kind=torch.optim.SGD, lr=0.0):
    policy = Policy(dtype, master=master, loss_scale=64.0 if dtype == "fp16" else None)
    return mp.wrap(model, kind(model.parameters(), lr=lr), precision=policy, fused=False)


def train(model, opt, steps, after_step=lambda: None):
    for _ in range(steps):
        opt.scale(model(X).mean()).backward()
        opt.step()
        opt.zero_grad()
        with torch.no_grad():
            after_step()


def rounded(model):
    return {name for name, parameter in model.named_parameters() if parameter.itemsize == 2}


def assert_sums_as_in_fp32(model, loss_of=lambda model: model().mean(), dtype="bf16", scales=True, prepare=lambda x: x):
    """In three steps, since only the first two are searched in any case."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    loss_of(plain := copy.deepcopy(model)).backward()
    opt, call = wrapped(model, dtype=dtype), prepare(model)
    for _ in range(3):
        (opt.scale(loss_of(call)) if scales else loss_of(call)).backward()
        for name, found in opt.gradients().items():
            expected = plain.get_parameter(name).grad.to_dense()
            assert (found.to_dense() - expected).norm() <= 2**-7 * expected.norm()  # Two roundings to bf16.
        opt.step()
        opt.zero_grad()


def by_hand(function):
    return lambda rows: Layer(lambda self: function(self.table), table=torch.randn(rows, 4))


def layer(kind, *inputs, **options):
    return lambda rows: Layer(lambda self: self.table(*inputs), table=kind(rows, 4, **options))


def tied(rows):
    model = Layer(lambda self: self.table(IDS) + self.head(X[:1, :4])[0, 0], table=nn.Embedding(rows, 4))
    model.head = nn.Linear(4, rows, bias=False)
    model.head.weight = model.table.weight
    return model


TABLES = {
    "embedding": layer(nn.Embedding, IDS.view(64, 64).t().int()),
    "padding": layer(nn.Embedding, IDS, padding_idx=1),
    "max_norm": layer(nn.Embedding, IDS, max_norm=100.0),
    "by frequency": layer(nn.Embedding, IDS, scale_grad_by_freq=True),
    "sparse": layer(nn.Embedding, IDS, sparse=True),
    "subclass": layer(Scaled, IDS),
    "tied": tied,
    **{f"bag {mode}": layer(nn.EmbeddingBag, IDS.view(-1, 2), mode=mode) for mode in ("sum", "mean", "max")},
    "weighted bag": layer(nn.EmbeddingBag, IDS.view(-1, 2), None, torch.ones(2048, 2), mode="sum"),
    "functional": by_hand(partial(functional.embedding, IDS)),
    "functional bag": by_hand(partial(functional.embedding_bag, IDS.view(-1, 2))),
    "index": by_hand(lambda table: table[IDS]),
    "index of a view": by_hand(lambda table: (2 * table).t()[:, IDS]),
    "index_select": by_hand(lambda table: table.index_select(0, IDS)),
    "gather": by_hand(lambda table: table.gather(0, IDS[:, None].expand(-1, 4))),
    "take": by_hand(lambda table: table.take(IDS)),
    "recomputed": by_hand(lambda table: checkpoint(lambda: table[IDS].sin(), use_reentrant=False)),
    "reentrant": lambda rows: Layer(
        lambda self: checkpoint(self.inner, torch.ones(1, requires_grad=True), use_reentrant=True),
        inner=Layer(lambda self, x: self.table[IDS] * x, table=torch.randn(rows, 4)),
    ),
    "steps": by_hand(lambda table: torch.stack([(table * 0.3)[0] for _ in range(300)])),
    "steps of a row": by_hand(lambda table: torch.stack([table[step % 2] for step in range(600)])),
    "steps of a view": by_hand(lambda table: torch.stack([row * 0.3 for row in [table[0]] * 300])),
}


@pytest.mark.parametrize(
    ("table", "rows"), [*((x, LARGE) for x in TABLES), *((x, SMALL) for x in ("embedding", "tied", "index", "steps"))]
)
def test_many_terms_are_summed_in_fp32(table, rows):
    assert_sums_as_in_fp32(model := TABLES[table](rows))
    assert bool(rounded(model)) == (rows == LARGE or table == "tied")


@pytest.mark.parametrize("table", ["embedding", "index", "steps"])
@pytest.mark.parametrize(("dtype", "scales"), [("fp16", True), ("bf16", False)])
def test_sums_need_neither_bf16_nor_a_call_of_scale(table, dtype, scales):
    assert_sums_as_in_fp32(TABLES[table](LARGE), dtype=dtype, scales=scales)


def test_a_loss_may_use_the_model_at_many_steps_or_read_its_table():
    assert_sums_as_in_fp32(nn.Linear(8, 2), lambda model: sum(model(X[:1]).sum() for _ in range(100)))
    assert_sums_as_in_fp32(nn.Embedding(LARGE, 4), lambda model: model.weight[IDS].mean())


def test_a_table_inside_a_checkpoint_breaks_no_graph():
    parts = {"layer": nn.Embedding(LARGE, 4), "bare": TABLES["index"](LARGE)}
    wrapped(
        model := Layer(lambda self: checkpoint(lambda: self.layer(IDS) + self.bare(), use_reentrant=False), **parts)
    )
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(), model())


@pytest.mark.parametrize("table", ["embedding", "bag sum", "index"])
def test_a_compiled_table_is_one_graph_with_fp32_sums(table):
    torch._dynamo.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
        assert_sums_as_in_fp32(TABLES[table](LARGE), prepare=compiled)


def test_an_embedding_makes_no_fp32_tensor_of_its_size():
    opt = wrapped(model := nn.Embedding(1 << 16, 4))
    with torch.profiler.profile(profile_memory=True) as profile:
        opt.scale(model(IDS).mean()).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == model.weight.nbytes


def test_an_ordinary_model_is_not_searched_after_two_steps(monkeypatch):
    model = Layer(lambda self, x: self.head(self.table(IDS)), table=nn.Embedding(LARGE, 4), head=nn.Linear(4, 2))
    train(model, opt := wrapped(model), 2)
    monkeypatch.setattr("mpcore.torch._weights.repeats._Search", None)
    train(model, opt, 2)


@pytest.mark.parametrize("how", [partial(mp.cast, precision="bf16"), wrapped, partial(wrapped, master="stochastic")])
def test_small_parameters_stay_fp32_unless_a_product_reads_them(how):
    products = nn.ModuleList([nn.Linear(2, 2), nn.Conv1d(2, 2, 1), nn.GRU(2, 2), nn.MultiheadAttention(2, 1)])
    model = Layer(None, gain=torch.ones(8), gains=nn.ParameterList([torch.ones(2)]), act=nn.PReLU(), products=products)
    how(model)
    assert rounded(model) == {name for name, _ in products.named_parameters("products")}
    how(container := nn.ParameterList([torch.ones(2)]))
    assert rounded(container) == {"0"}


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_hugging_faces_lists_count_at_any_depth(dtype):
    inner = Layer(lambda self, x: self.mlp_wo(x), mlp_wo=nn.Linear(8, 2, False), gate=nn.Linear(8, 2))
    inner._keep_in_fp32_modules, inner._keep_in_fp32_modules_strict = ["wo"], {"ga*.weight"}
    model = Layer(lambda self, x: self.inner(x), inner=inner, wo=nn.Linear(2, 2, False))
    assert not rounded(mp.cast(copy.deepcopy(model), "fp32"))
    wrapped(model, dtype=dtype)
    assert rounded(model) == {"wo.weight", "inner.gate.bias", *(["inner.mlp_wo.weight"] if dtype == "bf16" else [])}
    assert model(X * 1e7).isfinite().all()


def follow(update):
    def start(model):
        target = copy.deepcopy(model)
        return lambda: list(map(update, target.parameters(), model.parameters()))

    return start


def edit(change):
    return lambda model: lambda: list(map(change, model.parameters()))


DROPPED = {
    "average": lambda model: partial(
        swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999)).update_parameters, model
    ),
    "target": follow(lambda slow, fast: slow.lerp_(fast, 0.001)),
    "target by data": follow(lambda slow, fast: slow.data.mul_(0.999).add_(fast.data, alpha=0.001)),
    "decay": edit(lambda p: p.mul_(1 - 1e-4)),
    "decay by operator": edit(lambda p: p.__isub__(1e-4 * p)),
    "decay by copy": edit(lambda p: p.copy_(p * (1 - 1e-4))),
    "decay of all": lambda model: lambda: torch._foreach_mul_(list(model.parameters()), 1 - 1e-4),
}
HEALTHY = {
    "reference": follow(lambda slow, fast: None),
    "hard target": follow(lambda slow, fast: slow.copy_(fast)),
    "fp32 target": lambda model: partial(torch.lerp, copy.deepcopy(model).float().weight, torch.ones(16, 8), 0.001),
    "snapshots": lambda model: lambda: (copy.deepcopy(model), pickle.dumps(model)),
    "reload": lambda model: lambda: model.load_state_dict(model.state_dict()),
    "idle clamp": edit(lambda p: p.clamp_(-9, 9)),
    "mask": edit(lambda p: p.mul_(p > 0)),
    "large decay": edit(lambda p: p.mul_(0.9)),
}


@pytest.mark.parametrize(
    ("habit", "master"), [*((x, "copy") for x in DROPPED), ("target", "split"), ("decay", "stochastic")]
)
def test_updates_that_rounding_drops_are_told_once(habit, master):
    torch.manual_seed(0)
    opt = wrapped(model := nn.Linear(8, 16), master, lr=0.05)
    with pytest.warns(UserWarning, match="16-bit weight.*rounding drops.*as_fp32") as caught:
        train(model, opt, 70, DROPPED[habit](model))
    assert len(caught) == 1
    assert type(model.weight) is nn.Parameter


@pytest.mark.parametrize("habit", HEALTHY)
def test_other_copies_and_edits_are_quiet(habit):
    opt = wrapped(model := nn.Linear(8, 16), "stochastic", lr=0.05)
    train(model, opt, 20, HEALTHY[habit](model))
    assert type(model.weight) is nn.Parameter


def test_an_average_that_is_kept_inside_as_fp32_is_quiet_and_right():
    opt = wrapped(model := nn.Linear(8, 16), lr=0.05)
    with opt.as_fp32():
        target, expected = copy.deepcopy(model), opt.masters()["weight"]

    def update():
        expected.lerp_(opt.masters()["weight"].mul_(1 - 1e-4), 0.001)
        with opt.as_fp32():
            target.weight.lerp_(model.weight.mul_(1 - 1e-4), 0.001)

    train(model, opt, 10, update)
    assert torch.equal(target.weight, expected)


@pytest.mark.parametrize("how", [partial(mp.cast, precision="bf16"), wrapped])
@pytest.mark.parametrize(
    "cast",
    [
        lambda steps, weight: steps.to(weight.dtype),
        lambda steps, weight: steps.float().type_as(weight),
        lambda steps, weight: torch.arange(int(steps[0]), int(steps[0]) + 8, dtype=weight.dtype),
    ],
)
def test_whole_numbers_that_are_rounded_are_told_once(cast, how):
    how(model := Layer(lambda self, steps: self.head(cast(steps, self.head.weight)), head=nn.Linear(8, 2)))
    model(torch.arange(8))
    with pytest.warns(UserWarning, match="whole numbers to bf16: 997 became 996.*keep_fp32"):
        model(torch.arange(997, 1005))
    model(torch.arange(997, 1005))


def test_masks_and_fractions_may_take_the_weights_dtype():
    mp.cast(model := Layer(lambda self, xs: [x.to(self.head.weight) for x in xs], head=nn.Linear(8, 2)), "bf16")
    model([X * 1000, X > 0.5, (X > 0.5) * -10000.0, torch.arange(256), torch.ones(0)])


def without_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.head(x)


@pytest.mark.parametrize(
    "forward",
    [
        without_autocast,
        lambda self, x: torch.linalg.slogdet(self.head.weight),
        lambda self, x: self.head.weight.clone().index_put_((torch.arange(8),), x[:8]),
    ],
)
def test_an_error_about_dtypes_names_a_way_out_that_works(forward):
    wrapped(model := nn.Sequential(Layer(forward, head=nn.Linear(8, 8))))
    with pytest.raises(RuntimeError, match=r"mpcore has rounded .* to bf16, and the code in '0.*keep_fp32"):
        model(X)
    mp.cast(model, Policy("bf16", keep_fp32="0.head"))(X)


def test_other_errors_get_no_note():
    with pytest.raises(RuntimeError) as caught:
        mp.cast(nn.Linear(3, 3), "bf16")(X)
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: nn.utils.clip_grad_norm_(weight, 0.1),
        lambda weight: weight.grad.data.clamp_(-0.1, 0.1),
        lambda weight: setattr(weight, "grad", weight.grad + 0.01 * weight.detach()),
    ],
)
def test_an_edit_of_a_scaled_gradient_is_refused(change):
    opt = wrapped(model := nn.Linear(8, 2), dtype="fp16")
    opt.scale(model(X).mean()).backward()
    change(model.weight)
    with pytest.raises(mpcore.ConfigError, match=r"scaled.*clip_norm"):
        opt.step()
    opt.zero_grad()
    train(model, opt, 1)
    assert opt.stats.steps == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda grad: grad.div_(4),
        lambda grad: grad.data.mul_(torch.arange(8) % 2),
        lambda grad: grad.neg_(),
        lambda grad: grad.nan_to_num_(),
        lambda grad: grad[0, :1].fill_(torch.inf),
    ],
)
def test_an_edit_that_is_right_at_any_scale_counts(change):
    def run(edit):
        torch.manual_seed(0)
        opt = wrapped(model := nn.Linear(8, 2), dtype="fp16")
        for _ in range(3):
            opt.scale(model(X).mean()).backward()
            edit(model, opt)
            opt.step()
            opt.zero_grad()
        return dict(opt.masters())

    expected = run(lambda _, opt: change(opt.gradients()["weight"]))
    torch.testing.assert_close(run(lambda model, _: change(model.weight.grad)), expected)


def test_a_clip_that_begins_later_is_refused_the_second_time():
    opt = wrapped(model := nn.Linear(8, 2), dtype="fp16")

    def clipped_step():
        opt.scale(model(X).mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        opt.step()
        opt.zero_grad()

    train(model, opt, 2)
    clipped_step()
    train(model, opt, 2)
    with pytest.raises(mpcore.ConfigError, match="scaled"):
        clipped_step()

"""Opt levels, and the gradients between `scale_loss` and the step."""

import copy
import inspect
import json
import math
import pickle
import random
import types
import warnings
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

import mpcore
import mpcore.torch as mp
from mpcore.torch.apex import amp, fp16_utils
from tests.on_torch.apex.common import Weights, assert_equal, backward, batch, masters, network, scale, train

HALF, FLOAT = torch.float16, torch.float32
TRACES = json.loads((Path(__file__).parents[2] / "data" / "scaler_traces.json").read_text())


def start(level="O2", device="cpu", w=(1.0, 1.0), **options):
    model = Weights(w=w).to(device)
    return amp.initialize(model, optim.SGD(model.parameters(), lr=1), opt_level=level, **options)


def dynamic(level, device="cpu", **options):
    return start(level, device, loss_scale="dynamic", max_loss_scale=1024, **options)


@pytest.mark.parametrize(
    ("level", "options", "linear", "norm", "master", "output"),
    [
        ("O0", {}, FLOAT, FLOAT, FLOAT, FLOAT),
        ("O0", {"loss_scale": "128.0"}, FLOAT, FLOAT, FLOAT, FLOAT),
        ("O1", {}, FLOAT, FLOAT, FLOAT, HALF),
        ("O1", {"cast_model_outputs": FLOAT}, FLOAT, FLOAT, FLOAT, FLOAT),
        ("O1", {"patch_torch_functions": False}, FLOAT, FLOAT, FLOAT, FLOAT),
        ("O2", {}, HALF, FLOAT, FLOAT, FLOAT),
        ("O2", {"keep_batchnorm_fp32": "False", "cast_model_outputs": HALF}, HALF, HALF, FLOAT, HALF),
        ("O2", {"cast_model_type": torch.bfloat16, "loss_scale": 1}, torch.bfloat16, FLOAT, FLOAT, FLOAT),
        ("O2", {"master_weights": False, "loss_scale": 16}, HALF, FLOAT, HALF, FLOAT),
        ("O3", {}, HALF, HALF, HALF, FLOAT),
        ("O3", {"keep_batchnorm_fp32": "True", "master_weights": True}, HALF, FLOAT, FLOAT, FLOAT),
    ],
)
def test_each_level_has_its_dtypes_and_follows_fp32(device, level, options, linear, norm, master, output):
    reference = network().to(device)
    plain = optim.SGD(reference.parameters(), lr=10, momentum=0.5)
    amp.initialize(reference, plain, enabled=False)
    train(reference, plain, range(4))

    model = network().to(device)
    optimizer = optim.SGD(model.parameters(), lr=10, momentum=0.5)
    assert amp.initialize(model, optimizer, opt_level=level, **options) == (model, optimizer)
    train(model, optimizer, range(4))
    found = model[0].weight.dtype, model[1].weight.dtype, masters(optimizer)[0].dtype, model(batch(0).to(device)).dtype
    assert found == (linear, norm, master, output)
    tolerance = 0 if level == "O0" else 5e-3 if linear is torch.bfloat16 else 2e-3
    torch.testing.assert_close([x.float() for x in masters(optimizer)], masters(plain), rtol=0, atol=tolerance)
    assert (masters(plain)[-1].cpu() - network()[-1].bias).abs().max() > 1e-2
    assert {value.dtype for value in model.state_dict().values()} == {FLOAT, torch.int64}


@pytest.mark.parametrize(("master_weights", "expected"), [(True, 1 - 8 * 2**-14), (False, 1)])
def test_small_updates_need_master_weights(master_weights, expected):
    model, optimizer = start(master_weights=master_weights, loss_scale=4)
    for _ in range(8):
        backward(model.loss(w=2**-14), optimizer)
        optimizer.step()
        model.zero_grad()
    assert model.w.tolist() == [expected] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt_level": "02"}, "letter O"),
        ({"opt_level": "O1", "master_weights": True}, "master_weights"),
        ({"opt_level": "O1", "keep_batchnorm_fp32": "False"}, "keep_batchnorm"),
        ({"opt_level": "O1", "cast_model_type": HALF}, "cast_model_type"),
        ({"patch_torch_functions": True}, "use O1"),
        ({"keep_batchnorm_fp32": "yes"}, "True or False"),
        ({"loss_scale": "auto"}, "'dynamic'"),
        ({"loss_scale": 0}, "loss_scale"),
        ({"num_losses": 0}, "num_losses"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, "min_loss_scale"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = network()
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(mpcore.ConfigError, match=message):
        amp.initialize(model, optimizer, **{"opt_level": "O2"} | options)
    assert model[0].weight.dtype is FLOAT
    assert not hasattr(optimizer, "_amp_stash")


def test_bad_set_ups_are_refused_with_apexs_error_types(path):
    with pytest.raises(RuntimeError, match=r"Call amp\.initialize"):
        backward(torch.ones(()), None)
    model, optimizer = start("O0")
    for arguments, error, message in [
        ((model, optimizer), RuntimeError, "only once"),
        (((model,),), TypeError, "list of them"),
        ((network().half(),), RuntimeError, "half"),
        ((nn.DataParallel(model),), RuntimeError, "DataParallel"),
        ((model, fp16_utils.FP16_Optimizer(optim.SGD(model.parameters()))), RuntimeError, "FP16_Optimizer"),
    ]:
        with pytest.raises(error, match=message):
            amp.initialize(*arguments)
    with pytest.raises(mpcore.ConfigError, match="num_losses"):
        backward(model.loss(w=1), optimizer, loss_id=1)
    with pytest.raises(mpcore.ConfigError, match=r"through amp\.initialize"):
        backward(model.loss(w=1), optim.SGD(model.parameters()))
    with pytest.raises(mpcore.ConfigError, match="state_dict"):
        mp.save(path, model, optimizer)


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_inference_needs_no_optimizer(level):
    model = network().eval()
    expected = model(batch(0))
    assert amp.initialize(model, opt_level=level) is model
    for each in (model, model.forward, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(each(batch(0)).float(), expected, atol=5e-3, rtol=0)
    assert list(inspect.signature(model.forward).parameters) == ["input"]


def test_copies_and_replicas_run_their_own_weights():
    model = amp.initialize(nn.Linear(1, 1, bias=False), opt_level="O2")
    for other in (copy.deepcopy(model), model._replicate_for_data_parallel()):
        other.weight, other.bias = nn.Parameter(torch.full((1, 1), 7, dtype=HALF)), None
        assert other(torch.ones(1)).item() == 7


def test_inputs_and_outputs_are_cast_through_containers():
    class Batch:
        def __init__(self, x):
            self.x = x

        def to(self, dtype):
            return Batch(self.x.to(dtype))

    class Echo(nn.Linear):
        def forward(self, items, *, custom):
            assert [items["x"][0].dtype, custom.x.dtype, items["ids"].dtype] == [HALF, HALF, torch.int64]
            return OrderedDict(items), custom

    model = amp.initialize(Echo(1, 1), opt_level="O2")
    items, custom = model({"x": [torch.ones(1)], "ids": torch.tensor(30001), "text": "a"}, custom=Batch(torch.ones(1)))
    assert (type(items), items["x"][0].dtype, items["ids"], custom.x.dtype) == (OrderedDict, FLOAT, 30001, FLOAT)


def test_o1_reaches_beyond_the_model_until_another_level_replaces_it(device):
    x = torch.full((4, 4), 100.0, device=device)
    first = amp.initialize(nn.Linear(4, 4).to(device), opt_level="O1")
    product = x @ x
    assert product.dtype is HALF
    assert (product**2).sum() == 16 * 40000.0**2
    assert {f(product).dtype for f in (torch.exp, torch.sum, torch.norm, lambda y: y.softmax(0))} == {FLOAT}
    assert functional.mse_loss(product, x).isfinite()
    assert functional.binary_cross_entropy(product.sigmoid(), x / 100) == 0
    assert nn.LSTM(4, 4).to(device)(product[None])[0].isfinite().all()
    assert nn.LSTM(4, 4).to(device)(nn.utils.rnn.pack_sequence([product]))[0].data.isfinite().all()
    first(x)
    first.load_state_dict({"weight": torch.eye(4), "bias": torch.zeros(4)})
    assert_equal(first(x).float(), x)
    assert amp.initialize(nn.Linear(4, 4).to(device), opt_level="O0")(x).dtype is (x @ x).dtype is FLOAT


def test_registered_and_decorated_functions_act_under_o1_alone():
    def dtypes(*args):
        return [x.dtype for x in args]

    space = types.SimpleNamespace(half=dtypes, float=dtypes, promote=dtypes)
    amp.register_half_function(space, "half")
    amp.register_float_function(space, "float")
    amp.register_promote_function(space, "promote")
    decorated = [amp.half_function(dtypes), amp.float_function(dtypes), amp.promote_function(dtypes)]
    args = torch.ones(1), torch.ones(1).half(), torch.tensor(1)
    cast = [[dtype, dtype, torch.int64] for dtype in (HALF, FLOAT, FLOAT)]
    for level, expected in [("O1", cast), ("O2", [dtypes(*args)] * 3)]:
        start(level)
        assert [f(*args) for f in vars(space).values()] == [f(*args) for f in decorated] == expected
    assert space.half is dtypes
    with pytest.raises(ValueError, match="'absent'"):
        amp.register_half_function(space, "absent")


def test_disable_casts_nests_and_survives_errors():
    model, x = amp.initialize(nn.Linear(4, 4)), batch(0)
    with amp.disable_casts():
        with pytest.raises(ZeroDivisionError), amp.disable_casts():
            _ = 1 / 0
        assert model(x).dtype is amp.half_function(torch.relu)(x).dtype is FLOAT
    assert model(x).dtype is HALF
    assert amp.float_function(model)(x.half()).dtype is FLOAT


def test_the_old_handle_trains():
    handle, model = amp.init(loss_scale=8), Weights(w=[1.0])
    optimizer = handle.wrap_optimizer(optim.SGD(model.parameters(), lr=1))
    for context in (lambda loss: handle.scale_loss(loss, optimizer), optimizer.scale_loss):
        with context(model.loss(w=0.25)) as scaled:
            scaled.backward()
    optimizer.step()
    assert (scaled.item(), model.w.item()) == (2, 0.5)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_gradients_are_unscaled_on_exit_and_may_be_clipped_after_each_micro_batch(device, level):
    model, optimizer = dynamic(level, device)
    held = list(amp.master_params(optimizer))
    backward(model.loss(w=[3.0, 4.0]), optimizer)
    assert held[0].grad.tolist() == [3, 4]
    assert model.w.grad.tolist() == ([3072, 4096] if level == "O2" else [3, 4])
    assert optimizer.param_groups[0]["params"][0] is held[0]
    assert nn.utils.clip_grad_norm_(amp.master_params(optimizer), 2.5) == 5
    amp._amp_state.loss_scalers[0]._loss_scale = 64
    backward(model.loss(w=[0.5, -1.0]), optimizer)
    optimizer.step()
    assert model.w.tolist() == pytest.approx([-1, 0], abs=1e-6)


def test_edits_of_the_models_scaled_gradients_do_not_count_under_o2():
    model, optimizer = dynamic("O2")
    for _ in range(2):
        backward(model.loss(w=[45.0, 60.0]), optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    assert model.w.tolist() == [-89, -119]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("delay", [None, "delay_unscale", "delay_overflow_check"])
def test_one_bad_micro_batch_skips_one_step(device, level, delay, capsys):
    model, optimizer = dynamic(level, device)
    for window in ([1.0, math.inf, 1.0], [1.0, 2.0, 3.0]):
        for index, gradient in enumerate(window):
            backward(model.loss(w=gradient), optimizer, **{delay: index < 2} if delay else {})
        assert nn.utils.clip_grad_norm_(amp.master_params(optimizer), 100).isfinite() == (math.inf not in window)
        optimizer.step()
        model.zero_grad()
    assert model.w.tolist() == [-5, -5]
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 512, "unskipped": 1 if delay else 4}}
    assert "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 512.0" in capsys.readouterr().out


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_random_call_orders_equal_a_plain_sum(device, level):
    rng = random.Random(0)
    model = Weights(a=[0.0], b=[0.0]).to(device)
    _, optimizer = amp.initialize(
        model, optim.SGD(model.parameters(), lr=1), opt_level=level, num_losses=2, max_loss_scale=64
    )
    amp._amp_state.loss_scalers[1]._loss_scale = 8
    weights, total, delayed = {"a": 0, "b": 0}, {}, False
    for _ in range(300):
        action = rng.choice(["backward"] * 4 + ["step", "optimizer"] + ["model", "clamp"] * (not delayed))
        if action == "backward":
            gradients = {name: float(rng.randint(-4, 4)) for name in rng.sample("ab", rng.randint(1, 2))}
            delayed = rng.random() < 0.3
            backward(model.loss(**gradients), optimizer, loss_id=rng.randrange(2), delay_unscale=delayed)
            total |= {name: total.get(name, 0) + value for name, value in gradients.items()}
        elif action == "clamp":
            for master in (x for x in amp.master_params(optimizer) if x.grad is not None):
                master.grad = master.grad.clamp(-2, 2)
            total = {name: max(-2, min(2, value)) for name, value in total.items()}
        else:
            if action == "step":
                optimizer.step()
                weights = {name: value - total.get(name, 0) for name, value in weights.items()}
                assert {name: p.item() for name, p in model.named_parameters()} == weights
            optimizer.zero_grad(set_to_none=rng.random() < 0.5) if action == "optimizer" else model.zero_grad()
            backward(model.loss(a=0.0, b=0.0), optimizer) if action == "model" else None
            total, delayed = {}, False


def test_a_clamp_does_not_hide_an_overflow_and_a_static_scale_skips_too():
    model, optimizer = start(loss_scale=8)
    backward(model.loss(w=math.inf), optimizer)
    nn.utils.clip_grad_value_(amp.master_params(optimizer), 1)
    optimizer.step()
    assert (model.w.tolist(), scale()) == ([1, 1], 8)


def test_each_loss_has_its_scaler_and_skips_the_optimizers_that_it_names():
    models = [Weights(w=[1.0]), Weights(w=[1.0])]
    given = [optim.SGD(model.parameters(), lr=1) for model in models]
    (a, b), both = amp.initialize(models, given, opt_level="O2", num_losses=2, max_loss_scale=8)
    backward(a.loss(w=1.0) + b.loss(w=2.0), both)
    backward(a.loss(w=math.nan), both[0], loss_id=1)
    for optimizer in both:
        optimizer.step()
    assert (a.w.item(), b.w.item(), scale(0), scale(1)) == (1, -1, 8, 4)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_parameter_in_two_optimizers_is_unscaled_once(level):
    model = Weights(w=[1.0])
    _, both = amp.initialize(model, [optim.SGD(model.parameters(), lr=1) for _ in "ab"], opt_level=level, loss_scale=8)
    backward(model.loss(w=1.0), both)
    for optimizer in both:
        optimizer.step()
    assert model.w.item() == -1


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_sparse_gradients_stay_sparse(level):
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    _, optimizer = amp.initialize(model, optim.SGD(model.parameters(), lr=1), opt_level=level, loss_scale=1024)
    for _ in range(2):
        backward(model(torch.tensor([1, 1])).sum() * 40, optimizer)
    assert next(amp.master_params(optimizer)).grad.is_sparse
    optimizer.step()
    assert model.weight.flatten().tolist() == [0, -160, 0]


def test_parameters_may_join_thaw_and_be_edited():
    model = Weights(a=[1.0], b=[1.0], c=[1.0])
    model.b.requires_grad_(False)
    _, optimizer = amp.initialize(model, optim.SGD([model.a, model.b], lr=1), opt_level="O2", loss_scale=2)
    assert {p.dtype for p in model.parameters()} == {HALF}
    model.b.requires_grad_()
    optimizer.add_param_group({"params": model.c, "lr": 2})
    model.a.data.fill_(5)
    list(amp.master_params(optimizer))[1].data.fill_(7.0001)
    backward(model.loss(a=1.0, b=1.0, c=1.0), optimizer)
    optimizer.step()
    assert torch.cat(masters(optimizer)).tolist() == pytest.approx([4, 6.0001, -1], abs=1e-6)
    assert [p.item() for p in model.parameters()] == [4, 6, -1]


@pytest.mark.parametrize("before", [True, False])
def test_a_scheduler_neither_warns_nor_leaves_the_fused_path(before):
    model = Weights(w=[1.0])
    optimizer = optim.SGD(model.parameters(), lr=1)
    steps = [
        lambda: optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        lambda: amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=8),
    ]
    scheduler = [step() for step in steps[:: 1 if before else -1]][not before]
    with warnings.catch_warnings(action="error"):
        for gradient in (math.inf, 1.0):
            backward(model.loss(w=gradient), optimizer)
            optimizer.step()
            scheduler.step()
    assert model.w.item() == 0.5
    assert optimizer._amp_stash.stepper.engine._routes[0]._why_generic is None


def test_a_users_own_optimizer_sees_masters_and_no_casts():
    class Own(optim.Optimizer):
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            weight.data -= (weight.grad[None] @ torch.eye(2))[0]

    for level in ("O1", "O2"):
        model = Weights(w=[1.0, 1.0])
        _, optimizer = amp.initialize(model, Own(model.parameters(), {}), opt_level=level)
        backward(model.loss(w=2.0**-30 * 2**8), optimizer)
        optimizer.step()
        assert masters(optimizer)[0].tolist() == [1 - 2**-22] * 2


@pytest.mark.parametrize(("level", "make"), [("O2", optim.SGD), ("O0", optim.LBFGS), ("O1", optim.LBFGS)])
def test_closures(level, make):
    model = Weights(w=[0.0])
    _, optimizer = amp.initialize(model, make(model.parameters(), lr=0.5), opt_level=level, max_loss_scale=8)

    def closure():
        optimizer.zero_grad()
        backward(loss := (model.w.float() - 3).square().sum(), optimizer)
        return loss

    assert optimizer.step(closure) == 9
    assert model.w.item() == pytest.approx(3, abs=1e-3)


def test_a_loss_that_stays_infinite_is_reported():
    model, optimizer = start()
    with pytest.raises(mpcore.StalledError, match="100 backward passes"):
        [backward(model.loss(w=math.nan), optimizer) for _ in range(101)]


@pytest.mark.parametrize("trace", [t for t in TRACES["traces"] if t["peer"] == "apex.amp.LossScaler"])
def test_the_scaler_follows_apexs_recordings(trace):
    config, found = trace["peer_config"], []
    model, optimizer = start(min_loss_scale=config["min_loss_scale"], max_loss_scale=config["max_loss_scale"])
    amp._amp_state.loss_scalers[0]._scale_seq_len = config["scale_window"]
    for overflow in TRACES["overflow"]:
        backward(model.loss(w=math.inf if overflow else 0.0), optimizer)
        found.append(scale())
    assert found == trace["scale_after"]


def test_o2_rounds_small_parameters_and_declared_ones_too():
    model = nn.Sequential(nn.Embedding(2, 2), nn.PReLU(), nn.Linear(2, 2))
    model._keep_in_fp32_modules_strict = ["2"]
    amp.initialize(model, opt_level="O2", verbosity=0)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}

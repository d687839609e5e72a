"""The GPU path: in Triton's interpreter against the reference, and compiled for real GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mpcore
import mpcore.torch as mp
from mpcore import rules
from mpcore._scaler import Verdict, start
from mpcore.kernels import control, reference, triton_writer
from mpcore.kernels.plan import Variant
from mpcore.torch._base import device as _device
from mpcore.torch._optimizer import engine_of
from mpcore.torch._step import scaler as _scaler
from mpcore.torch._step import triton as _triton
from mpcore.torch._step.updater import Criteria
from tests import backends
from tests.contract import INF, fixed
from tests.kernel_checks import (
    GUARD,
    KEY,
    ROUNDINGS,
    RULES,
    SMALLER,
    STEPS,
    assert_equal_rows,
    assert_guards_stand,
    conversion_rows,
    encoding_case,
    guarded,
    keep,
    rounding_case,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")


@pytest.fixture
def gpu(request):
    with backends.activate("torch-cuda" if request.config.getoption("gpu") else "torch-triton-interpreted") as driver:
        yield driver


def require_real(gpu):
    if gpu.device != "cuda":
        pytest.skip("needs --gpu")


def update(variant, rule, rows, device):
    """The rows after a step, and the sums of their gradients' squares. Every second row is not aligned."""
    device, shifts = torch.device(device), [index % 2 for index in range(len(rows))]
    padded = [[np.pad(guarded(x).base, (shift, 0)) for x in row] for row, shift in zip(rows, shifts, strict=True)]
    tensors = [
        [torch.tensor(x.view(f"i{x.itemsize}"), device=device)[shift:] for x in row]
        for row, shift in zip(padded, shifts, strict=True)
    ]
    batch = _triton.TritonBatch(variant, [len(row[0]) for row in rows], [0] * len(rows), device)
    batch.addresses[:] = np.array([[tensor[GUARD:].data_ptr() for tensor in row] for row in tensors]).T
    batch.keys[:] = batch.phases[:] = KEY
    sums, counts = batch.measure().tolist(), torch.full((len(rows),), 2.0, device=device)
    control_row = control.pack(start(mpcore.LossScale())._replace(steps=STEPS), Verdict(True, 0.25, 0))
    batch.update([variant.trace.numbers(rule.options)], counts, _device.upload(np.array(control_row), device))
    assert (counts == 3).all()
    after = [
        [t.cpu().numpy().view(x.dtype) for t, x in zip(*pair, strict=True)] for pair in zip(tensors, rows, strict=True)
    ]
    assert_guards_stand(array for row in after for array in row)
    return [[array[GUARD:-GUARD] for array in row] for row in after], sums


@pytest.mark.parametrize(
    ("rule", "dtype", "master"), [(*x, "copy") for x in RULES] + SMALLER, ids=lambda x: getattr(x, "name", x)
)
def test_kernels_equal_the_reference_and_stay_inside_their_tensors(gpu, rule, dtype, master):
    variant = Variant(rule.trace(), dtype, dtype, master)
    before = reference.sample(variant, [triton_writer.CHUNK + 1024 + 19, 1030, 0, 1])
    after, sums = update(variant, rule, before, gpu.device)
    np.testing.assert_allclose(sums, [reference.measure(variant, row) for row in before], rtol=1e-12)
    assert_equal_rows(variant, rule, before, after)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_16_bit_value_and_every_tie_converts_exactly(gpu, dtype):
    variant = Variant(keep().trace(), dtype, dtype)
    before = [[np.concatenate(column) for column in zip(*conversion_rows(dtype)[:2], strict=True)]]
    assert_equal_rows(variant, keep(), before, update(variant, keep(), before, gpu.device)[0])


@pytest.mark.parametrize(("dtype", "master"), ROUNDINGS)
def test_the_smaller_masters_round_every_value_as_the_reference_does(gpu, dtype, master):
    variant, rows = rounding_case(dtype, master)
    before = [[np.concatenate(column)[:: 1 if gpu.device == "cuda" else 7] for column in zip(*rows, strict=True)]]
    assert_equal_rows(variant, keep(), before, update(variant, keep(), before, gpu.device)[0])


@pytest.mark.parametrize("slots", ["bf16", "8bit"])
def test_small_slots_encode_every_kind_of_value_as_the_reference_does(gpu, slots):
    rule, variant, before = encoding_case(slots)
    assert_equal_rows(variant, rule, before, update(variant, rule, before, gpu.device)[0])


def test_more_chunks_than_one_block_of_partial_sums_add_up(gpu):
    partials = torch.arange(10_000, dtype=torch.float64, device=gpu.device).reshape(2, 5000)
    first, totals = torch.tensor([0, 4990, 5000], device=gpu.device), torch.zeros_like(partials[:, :2]).contiguous()
    from mpcore.kernels.triton_support import add_partials

    _device.Launch(add_partials, 2, 2)(partials, first, torch.tensor([1, 0], device=gpu.device), totals)
    assert totals.tolist() == [[row[4990:].sum(), row[:4990].sum()] for row in partials]


def test_the_decision_takes_more_sums_than_one_block_and_keeps_those_of_a_skip(gpu):
    settings = mpcore.LossScale(init_scale=1)
    row = _device.upload(np.array(control.pack(start(settings), Verdict(True, 1, 0))), torch.device(gpu.device))
    decision = _triton.Decider(settings, row, 2500)
    decision.sums[[3, 2400]] = INF
    decision(Criteria(None, scaled=True))
    decision.sums += 4
    decision(Criteria(None, scaled=True))
    assert control.unpack(row.tolist())[1] == Verdict(True, 2, 200)
    assert decision.last_skip.nonzero().flatten().tolist() == [3, 2400]


def test_a_clip_that_a_trainer_sets_holds_for_that_step_alone(gpu):
    run = gpu.start({"w": [0.0, 0.0]}, "sgd", precision=fixed(8), lr=1.0)
    for limit in (INF, 1.0, INF, 2.5):
        run.backward(w=[3.0, 4.0])
        assert engine_of(run.opt).clip_in_step(limit) == 5
        run.opt.step()
        run.opt.zero_grad()
    assert -run.masters()["w"] == pytest.approx([3 + 0.6 + 3 + 1.5, 4 + 0.8 + 4 + 2])


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("rule", "launches"), [(rules.adamw(), 5), (rules.lamb(), 8)], ids=["adamw", "lamb"])
def test_a_step_launches_a_fixed_number_of_kernels_and_reads_nothing_back(gpu, rule, launches, monkeypatch):
    def work(tensors):
        gradients = {f"w{index}": [1.0, 2.0] for index in range(tensors)}
        run = gpu.start(gradients, rule, precision=fixed(8), clip_norm=1)
        run.step(gradients)
        run.backward(**gradients)
        with monkeypatch.context() as patch, Calls() as calls:
            patch.setattr(_device.Launch, "__call__", lambda *_: calls.seen.append("launch"))
            patch.setattr(_scaler._OnDevice, "read", None)
            for method in ("tolist", "cpu", "item"):
                patch.setattr(torch.Tensor, method, None)
            run.opt.scale(torch.ones((), device=gpu.device))
            run.opt.step()
        assert not any("_local_scalar_dense" in call for call in calls.seen)
        return [
            call for call in calls.seen if not any(word in call for word in ("clone", "lift_fresh", "pin", "_to_copy"))
        ]

    few = work(2)
    assert few == work(9)
    assert few.count("launch") == launches


def test_a_step_never_synchronises_with_a_real_gpu(gpu):
    require_real(gpu)
    run = gpu.start({"w": [1.0]}, "adamw", clip_norm=1, lr=torch.tensor(0.1, device="cuda"), capturable=True)
    run.step({"w": [0.5]})
    run.backward(w=[INF])
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.opt.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.stats.skipped


@pytest.mark.parametrize(
    ("rule", "policy"),
    [(rules.adamw, fixed(2**10, growth_interval=2)), (rules.lamb, mpcore.Policy("bf16", master="stochastic"))],
)
def test_a_cuda_graph_replays_a_whole_training_step_with_its_skips_and_its_learning_rate(gpu, rule, policy):
    require_real(gpu)

    def train(captured):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 1)).cuda()
        lr, x = torch.tensor(0.01, device="cuda"), torch.randn(8, 16, device="cuda")
        opt = mp.wrap(model, mp.from_rule(rule(lr=lr), model.parameters()), precision=policy, clip_norm=1)

        def step():
            opt.zero_grad()
            opt.scale(model(x).square().mean()).backward()
            opt.step()

        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        if captured:
            with torch.cuda.graph(graph):
                step()
        for index in range(8):
            x.copy_(torch.randn(8, 16) * (INF if index == 2 else 1))
            lr.mul_(0.8)
            graph.replay() if captured and index != 4 else step()
        return {name: value.tolist() for name, value in opt.masters().items()}, opt.stats

    masters, stats = train(captured=True)
    assert (masters, stats) == train(captured=False)
    assert (stats.steps, stats.skips) == (8, 1)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(("fused", "message"), [(True, "one ordinary step first"), (False, "only the fused GPU step")])
def test_a_capture_that_could_not_work_is_refused(gpu, fused, message):
    require_real(gpu)
    model = gpu.model(w=[1.0])
    opt = mp.wrap(model, torch.optim.AdamW(model.parameters()), precision="bf16", fused=fused)
    model(w=[1.0]).backward()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(mpcore.ConfigError, match=message):
        opt.step()
    opt.step()
    assert opt.stats.steps == 1


@pytest.mark.parametrize("fault", ["wrong", "unbuildable"])
def test_a_kernel_that_fails_its_first_use_gives_way_to_the_generic_path(gpu, fault, monkeypatch):
    @rules.rule()
    def descent(w, g, *, lr=0.5):
        return w - lr * g

    source = triton_writer.source
    spoil = (lambda text: text.replace(" - x", " + x")) if fault == "wrong" else (lambda text: text + "\n1 / 0")
    monkeypatch.setattr(triton_writer, "source", lambda variant: spoil(source(variant)))

    def prepared(fused):
        model = gpu.model(w=[1.0])
        opt = mp.wrap(model, mp.from_rule(descent(), model.parameters()), precision=fixed(8), fused=fused)
        opt.scale(model(w=[1.0])).backward()
        return opt

    opt = prepared(fused=True)
    with pytest.raises(mpcore.ConfigError, match="fused=True, but the kernel"):
        opt.step()
    assert (opt.masters()["w"], opt.stats.steps) == (1, 0)
    opt = prepared(fused=None)
    with pytest.warns(UserWarning, match="generic path"):
        opt.step()
    assert opt.masters()["w"] == 0.5
    assert opt.stats.path.startswith("generic: the kernel")


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_with_128_bit_accesses_exact_arithmetic_and_no_spills(capability):
    command = [sys.executable, "-m", "tests.on_torch.compile_for_gpu", str(capability)]
    kernels = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert {name: kernel["spilled"] for name, kernel in kernels.items()} == dict.fromkeys(kernels, 0)
    # A thread's eight elements: two accesses for each of the master, m and v, and one for each 16-bit tensor.
    assert (kernels["adamw.sweep0"]["loads128"], kernels["adamw.sweep0"]["stores128"]) == (8, 7)
    for name, kernel in kernels.items():
        if "sweep" in name or "measure" in name:
            assert (kernel["loads128"] > 0, kernel["registers"] <= 128, kernel["inexact"]) == (True, True, []), name


@pytest.mark.parametrize("target", ["70", "gfx942"], ids=["V100", "MI300"])
def test_kernels_compile_for_other_gpus(target):
    command = [sys.executable, "-m", "tests.on_torch.compile_for_gpu", target, "adamw"]
    kernel = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))["adamw.sweep0"]
    assert kernel["bytes"] if target == "gfx942" else (kernel["spilled"], kernel["inexact"]) == (0, [])

"""FSDP2 and DTensor: the step, against PyTorch's own optimizers on one whole model."""

import copy
import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import distributed, nn, optim
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mpcore
import mpcore.torch as mp
from mpcore import LossScale, Policy, rules
from mpcore.torch._optimizer import engine_of
from tests.contract import INF, fixed
from tests.on_torch.ranks import Net, adamw, assert_equal, batch, everything, in_turn, launch, masters, train, whole

SCALED = Policy("fp32", loss_scale=LossScale(init_scale=8))
OPTIMIZERS = {
    "adamw": lambda params: optim.AdamW(params, lr=0.01, foreach=False),
    "sgd": lambda params: optim.SGD(params, lr=0.1, momentum=0.9, foreach=False),
    "lamb": lambda params: mp.from_rule(rules.lamb(lr=0.01), params),
    "nadam": lambda params: type("Own", (optim.NAdam,), {})(params, foreach=False),  # Which is not fused.
}


def shard(model, device="cpu", mesh=None, **options):
    mesh = mesh or init_device_mesh(device, (distributed.get_world_size(),))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def reference(name, factor=1.0):
    """The weights after three clipped steps in one process, and the last norm."""
    opt = OPTIMIZERS[name]((model := Net()).parameters())
    for step in range(3):
        (factor * (model(batch(step)) - 1).square().mean()).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        opt.step()
        opt.zero_grad()
    return dict(model.state_dict()), norm.item()


def check_steps(make, *, split=True, cases=(("adamw", True), ("lamb", True), ("lamb", False)), factor=1.0):
    for name, fused in cases:
        model = make(Net())
        opt = mp.wrap(model, OPTIMIZERS[name](model.parameters()), precision=SCALED, clip_norm=0.5, fused=fused)
        train(model, opt, range(3), split=split, factor=factor)
        weights, norm = reference(name, factor)
        torch.testing.assert_close(masters(opt), weights, rtol=1e-4, atol=1e-5)
        assert opt.stats.grad_norm == pytest.approx(norm, rel=1e-4)

        before = everything(opt)[:2]
        opt.scale(model(batch(0).to(model[3].bias.device)).sum()).backward()
        if distributed.get_rank() == distributed.get_world_size() - 1:
            model[3].weight.grad.to_local()[0, 0] = INF
        opt.step()
        assert (opt.stats.skipped, opt.stats.scale, opt.stats.overflowed) == (True, 4, ("3.weight",))
        assert_equal(everything(opt)[:2], before)


def follow_one_process():
    check_steps(shard, cases=[(name, fused) for name in OPTIMIZERS for fused in (None, False)])
    check_steps(shard, cases=[("sgd", True), ("lamb", True)], factor=1e-4)
    check_steps(lambda model: shard(model, offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False)))
    check_steps(lambda model: shard(model, ignored_params=set(model[1].parameters())), split=False)
    check_steps(lambda model: shard(model, shard_placement_fn=lambda p: Shard(1) if p.shape == (5, 4) else None))
    mesh = init_device_mesh("cpu", (2,))
    check_steps(lambda model: parallelize_module(model, mesh, tensor_parallel()), split=False)

    model = shard(Net())
    opt = mp.wrap(model, OPTIMIZERS["lamb"]([{"params": [p]} for p in model.parameters()]), precision="bf16")
    model(batch(0)).sum().backward()
    with mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as all_reduce:
        opt.step()
    assert [call.args[0].numel() for call in all_reduce.call_args_list] == [8, 16]


def tensor_parallel():
    return {"3": ColwiseParallel(), "5": RowwiseParallel()}


def uneven_cuts():
    """For FSDP2 over `tensor_parallel`, which an old DTensor gathers wrongly."""
    refused = pytest.raises(mpcore.ConfigError, match=r"3\.weight.*6 rows into 4 uneven parts.*torch 2\.10")
    return refused if torch.__version__ < "2.10" else nullcontext()


def on_four():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    check_steps(lambda model: shard(model, mesh=mesh))  # HSDP.
    with uneven_cuts():
        check_steps(
            lambda model: shard(parallelize_module(model, mesh["tp"], tensor_parallel()), mesh=mesh["dp"]), split=False
        )
    torch.manual_seed(0)
    model = copy.deepcopy(plain := nn.Sequential(nn.Linear(4, 8)))  # Even cuts work in every release.
    opt = adamw(shard(parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()}), mesh=mesh["dp"]))
    assert_equal(masters(opt), dict(plain.state_dict()))
    # Two runs side by side, each on half of the ranks, and one of them longer.
    opt = adamw(model := shard(Net(), mesh=mesh["tp"]), ["fp16", "bf16"][half := mesh["dp"].get_local_rank()])
    train(model, opt, range(1 + half))
    assert opt.stats.steps + opt.stats.skips == 1 + half


def test_replicas_count_once_on_meshes_of_two_dimensions():
    launch(4, on_four)


def in_16_bits():
    for precision, dtype, tolerance in [(fixed(1024), torch.float16, 2e-3), ("bf16", torch.bfloat16, 2e-2)]:
        for gathered in (None, dtype):
            model = shard(Net(), mp_policy=MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32))
            opt = mp.wrap(model, OPTIMIZERS["sgd"](model.parameters()), precision=precision, clip_norm=0.5)
            assert_equal(masters(opt), dict(Net().state_dict()))
            seen = set()
            model[3].register_forward_hook(lambda _, __, output, seen=seen: seen.add(output.dtype))
            train(model, opt, range(3))
            assert (seen, model(batch(0)).dtype, opt.stats.path) == ({dtype}, torch.float32, "numba")
            torch.testing.assert_close(masters(opt), reference("sgd")[0], rtol=0, atol=tolerance)


def came_in_16_bits():
    for make in (
        shard,
        lambda model: shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
        lambda model: parallelize_module(model, init_device_mesh("cpu", (2,)), tensor_parallel()),
    ):
        results = []
        for dtype in (torch.bfloat16, torch.float32):
            opt = adamw(model := make(Net().bfloat16().to(dtype)), clip_norm=0.5)
            train(model, opt, range(3), split=False)
            results.append(everything(opt))
        assert_equal(*results)

    ran, gathered, loaded, frozen = (shard(Net().bfloat16()) for _ in range(4))
    ran(batch(0).bfloat16())
    gathered.unshard()
    (plain := optim.AdamW(loaded.parameters())).state[loaded[0].bias]["step"] = torch.ones(())
    opt = adamw(frozen.requires_grad_(False))
    for refused in (
        lambda: adamw(ran),
        lambda: adamw(ran[3]),
        lambda: adamw(gathered),
        lambda: mp.wrap(loaded, plain, precision="bf16"),
        lambda: train(frozen.requires_grad_(), opt, range(1)),
    ):
        with pytest.raises(mpcore.ConfigError, match="expected fp32 shards"):
            refused()
    frozen.requires_grad_(False)  # Its gradients are still there.
    with pytest.raises(mpcore.ConfigError, match="expected fp32 shards"):
        opt.step()
    assert loaded[0].weight.dtype is torch.bfloat16


def edits():
    model = shard(Net())
    opt = mp.wrap(model, optim.SGD(model.parameters(), lr=1), precision=SCALED)
    (plain := Net())(batch(0)).sum().backward()
    opt.scale(model(batch(0)).sum()).backward()
    gradients = opt.gradients()
    torch.testing.assert_close(whole(gradients["0.weight"]), plain[0].weight.grad)
    gradients["0.weight"].zero_()
    opt.scale(model(batch(0)).sum()).backward()  # It adds to the edit.
    opt.gradients()["3.weight"].mul_(2)
    opt.step()
    for layer, times in [(0, 1), (3, 4), (5, 2)]:
        torch.testing.assert_close(whole(model[layer].weight), plain[layer].weight - times * plain[layer].weight.grad)


def partial_gradients():
    mesh = init_device_mesh("cpu", (2,))
    for fused in (True, False):
        for exposed in (True, False):
            model = nn.ParameterDict({"w": distribute_tensor(torch.zeros(2), mesh, [Replicate()])})
            opt = mp.wrap(model, optim.SGD(model.parameters(), lr=1), precision="bf16", clip_norm=1, fused=fused)
            part = torch.tensor([[1.0, 5.0], [2.0, -1.0]][distributed.get_rank()])
            model["w"].grad = DTensor.from_local(part, mesh, [Partial()])
            if exposed:
                opt.gradients()["w"].clamp_(max=4)
            opt.step()
            assert opt.stats.grad_norm == 5
            torch.testing.assert_close(model["w"].to_local(), torch.tensor([-0.6, -0.8]))


def lacking_gradients():
    """As when no token reaches a rank's experts. Its shard then sits the step out, and the others are as ever."""
    results = []
    for lacks in (True, False):
        model = shard(Net())
        opt = mp.wrap(model, OPTIMIZERS["lamb"](model.parameters()), precision="bf16")
        model(batch(0)).sum().backward()
        if lacks and distributed.get_rank() == 1:
            model[3].weight.grad = None
        opt.step()
        results.append(masters(opt))
    moved = (results[0].pop("3.weight") != Net()[3].weight).any(1)
    assert moved.tolist() == [True] * 3 + [False] * 3
    assert_equal(results[0], {name: results[1][name] for name in results[0]})


def as_models_are_built():
    """On the meta device, partly frozen, with recomputed and compiled layers, two optimizers and a closure."""
    results = []
    for sharded in (True, False):
        with torch.device("meta" if sharded else "cpu"):
            model = Net()
        model[1].requires_grad_(False)
        model[3] = checkpoint_wrapper(model[3])
        model[5].compile(backend="eager")
        if sharded:
            fully_shard(model[3], reshard_after_forward=False)
            shard(model).to_empty(device="cpu")
            set_model_state_dict(model, Net().state_dict(), options=StateDictOptions(full_state_dict=True))
        optimizers = [OPTIMIZERS["lamb"](model[0].parameters()), OPTIMIZERS["nadam"](model[3].parameters())]
        opt = mp.wrap(model, optimizers, precision=Policy("bf16", master="param"), clip_norm=0.5)
        opt.add_param_group({"params": model[5].parameters()})

        def closure(model=model, opt=opt, sharded=sharded):
            for micro in range(2):
                if sharded:
                    model.set_requires_gradient_sync(micro == 1)
                opt.scale(model(batch(micro)).square().mean()).backward()

        for _ in range(2):
            opt.step(closure)
            model.zero_grad()
        results.append(masters(opt))
    torch.testing.assert_close(*results)


def refusals():
    rank, half = distributed.get_rank(), MixedPrecisionPolicy(torch.float16)
    for message, model, precision in [
        ("ranks differ in their policy", shard(Net()), ["fp16", "bf16"][rank]),
        ("in fp16, but the precision is bf16", shard(Net(), mp_policy=half), "bf16"),
        ("is to compute in fp32", shard(Net(), mp_policy=half), Policy("fp16", keep_fp32=["5"])),
        ("FSDP1", fsdp.FullyShardedDataParallel(Net(), device_id=torch.device("cpu")), "bf16"),
        ("DeepSpeed", type("DeepSpeedEngine", (Net,), {})(), "bf16"),
    ]:
        with pytest.raises(mpcore.ConfigError, match=message):
            adamw(model, precision)
    with pytest.raises(mpcore.ConfigError, match="clip_norm"):  # On both.
        adamw(shard(Net()), clip_norm=[1, -1][rank])
    with pytest.raises(mpcore.ConfigError, match="sharded"):
        mp.cast(shard(Net()), "bf16")
    opt = adamw(model := Net(), "fp32")
    with pytest.raises(mpcore.ConfigError, match="sharded after `wrap`"):
        train(shard(model), opt, range(1))


def test_on_two_ranks():
    steps = [follow_one_process, in_16_bits, came_in_16_bits, edits, partial_gradients, as_models_are_built]
    launch(2, in_turn, [*steps, lacking_gradients, refusals])


def interpreted():
    os.environ["TRITON_INTERPRET"] = "1"
    check_steps(shard, cases=[("lamb", True)])
    assert adamw(shard(Net())).stats.path == "triton"

    # A GPU's news of a stall reaches each host in its own time.
    opt = adamw(model := shard(nn.Sequential(nn.Linear(4, 1))), Policy("fp32", loss_scale=LossScale(max_skips=2)))
    train(model, opt, range(1), factor=INF)
    engine_of(opt)._scaler._device._copied = mock.Mock(query=lambda: distributed.get_rank() == 0)
    with mock.patch("torch.cuda.current_stream"), pytest.raises(mpcore.StalledError):
        train(model, opt, range(20), factor=INF)
    return opt.stats.skips


@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests below run the real thing")
def test_the_gpu_path_in_tritons_interpreter():
    pytest.importorskip("triton")
    assert_equal(*launch(2, interpreted))


def on_a_gpu(path):
    torch.cuda.set_device(0)
    check_steps(lambda model: shard(model, "cuda"))
    model = shard(Net(dropout=0.5).half(), "cuda", mp_policy=MixedPrecisionPolicy(torch.float16, torch.float32))
    opt = mp.wrap(model, OPTIMIZERS["lamb"](model.parameters()), precision=fixed(8), clip_norm=1)
    train(model, opt, range(2))
    mp.save(path, model, opt)
    train(model, opt, range(2, 4))
    expected = everything(opt)
    mp.load(path, model, opt)
    train(model, opt, range(2, 4))
    assert_equal(everything(opt), expected)
    assert opt.stats.path == "triton"
    if distributed.get_backend() == "nccl":
        opt.scale(model(batch(0).cuda()).sum()).backward()
        torch.cuda.set_sync_debug_mode("error")
        opt.step()
        torch.cuda.set_sync_debug_mode("default")

        opt = adamw(model := shard(Net(), "cuda", offload_policy=fsdp.CPUOffloadPolicy()))
        model[3].register_forward_hook(lambda _, __, output: assert_equal(output.element_size(), 2))
        train(model, opt, range(2))
        mp.save(path, model, opt)
        mp.load(path, model, opt)
        assert (opt.stats.steps, opt.stats.path) == (2, "numba")


def replicas_on_a_gpu():
    opt = adamw(model := Net(distributed.get_rank()).cuda(), Policy("bf16", master="split"))
    train(nn.parallel.DistributedDataParallel(model), opt, range(2))
    return everything(opt)


def shards_on_a_gpu():
    """With no gathering, which gloo may lack for a GPU: each rank compares its own rows."""
    mesh, rank = DeviceMesh.from_group(distributed.group.WORLD, "cuda"), distributed.get_rank()
    full = [nn.Parameter(p.detach().cuda()) for p in Net().parameters()]
    cut = nn.ParameterList(distribute_tensor(p.detach().clone(), mesh, [Shard(0)], src_data_rank=None) for p in full)
    pair = nn.ParameterList(full), cut
    opts = [mp.wrap(each, OPTIMIZERS["lamb"](each.parameters()), precision="fp32", clip_norm=1) for each in pair]
    for _ in range(2):
        for p, piece in zip(full, cut, strict=True):
            p.grad = torch.randn(p.shape).cuda()
            piece.grad = distribute_tensor(p.grad, mesh, [Shard(0)], src_data_rank=None)
        for opt in opts:
            opt.step()
    for p, piece in zip(full, cut, strict=True):
        torch.testing.assert_close(
            piece.to_local().flatten(), p.detach()[rank * -(-len(p) // 2) :][: -(-len(p) // 2)].flatten()
        )
    assert (opts[1].stats.path, opts[1].stats.grad_norm) == ("triton", pytest.approx(opts[0].stats.grad_norm))


@pytest.fixture
def gpu(request):
    if not request.config.getoption("gpu"):
        pytest.skip("needs --gpu")


@pytest.mark.usefixtures("gpu")
def test_on_one_gpu_with_nccl(path):
    launch(1, on_a_gpu, path, backend="nccl")
    launch(1, replicas_on_a_gpu, backend="nccl")


@pytest.mark.usefixtures("gpu")
def test_on_one_gpu_that_two_ranks_share():
    assert_equal(*launch(2, replicas_on_a_gpu))
    launch(2, shards_on_a_gpu)

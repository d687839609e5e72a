"""The audit's reading of a GPU's profile: on kernel names from published profiles, and with --gpu on a real one."""

import pytest
import torch
from torch import nn

import mpcore.torch as mp
from mpcore import Policy
from mpcore.torch._audit import device
from mpcore.torch._audit.device import tensor_core_share, uses_tensor_cores

TENSOR_CORES = [
    "nvjet_tst_128x128_64x4_1x2_h_bz_coopA",
    "nvjet_sm90_tst_64x8_64x16_4x1_v_bz_splitK_TNT",
    "sm80_xmma_fprop_implicit_gemm_f16f16_f16f32_f32_nhwckrsc_nhwc_tilesize128x32x32_stage4_g1_tensor16x8x16",
    "sm90_xmma_fprop_implicit_gemm_f16f16_f16f32_nhwc",
    "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_tn",
    "volta_h884gemm_64x64_ldg8_nn",
    "void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm>",
    "void flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 128, 4>>",
    "fmha_cutlassF_bf16_aligned_64x128_rf_sm80",
    "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7",
]
ORDINARY = [
    "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma_aligna4_alignc4",
    "cutlass3x_sm100_simt_sgemm_f32",
    "ampere_sgemm_128x64_nn",
    "ampere_scudnn_128x64_relu_xregs_large_nn_v1",
    "fmha_cutlassF_f32_aligned_64x64_rf_sm75",
    "void flash_fwd_splitkv_combine_kernel<Flash_fwd_kernel_traits<64, 64, 256, 4>>",
    "cublasLt::splitKreduce_kernel<32, 16, int, float>",
    "void at::native::vectorized_elementwise_kernel<4, at::native::GeluCUDAKernelImpl>",
    "Memcpy DtoD (Device -> Device)",
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def gpu(request):
    if not request.config.getoption("gpu"):
        pytest.skip("needs --gpu")


@pytest.fixture
def cuda(gpu):
    with torch.device("cuda"):
        yield


def test_kernels_are_told_apart_by_name_and_weighed_by_time():
    assert [name for name in TENSOR_CORES + ORDINARY if uses_tensor_cores(name)] == TENSOR_CORES
    assert tensor_core_share({TENSOR_CORES[0]: 3.0, ORDINARY[0]: 1.0}) == 0.75
    assert tensor_core_share({}) is None


@pytest.mark.parametrize(("python", "waits"), [(0.001, False), (0.009, True)])
def test_a_gpu_that_other_processes_slow_down_is_not_waiting_for_python(monkeypatch, python, waits):
    monkeypatch.setattr(device, "timings", lambda *_: [device.Timing(0.01, python)] * 2)
    monkeypatch.setattr(device, "kernel_seconds", lambda *_: {TENSOR_CORES[0]: 0.002})
    report = mp.audit(nn.Linear(8, 8), torch.randn(2, 8), precision="fp16")
    assert ("waits for Python" in report.reasons["batch"]) == waits


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_large_products_run_on_tensor_cores_unless_they_are_kept(cuda, precision):
    model, x = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))), torch.randn(8192, 4096)
    report = mp.audit(model, x, precision=precision)
    print(report)
    assert report.safe
    assert report.tensor_core_share > 0.6
    assert report.memory < report.fp32_memory
    assert not {"hardware", "sizes", "batch", "tf32"} & set(report.reasons)
    kept = mp.audit(model, x, precision=Policy(precision, keep_fp32=["*"]))
    assert kept.tensor_core_share < 0.05
    assert "100% of the matrix arithmetic" in kept.reasons["fp32"]


def test_convolutions_already_use_tensor_cores_in_fp32(cuda):
    model = nn.Sequential(*(nn.Conv2d(256, 256, 3, padding=1) for _ in range(3)))
    report = mp.audit(model, torch.randn(64, 256, 56, 56), precision="fp16")
    print(report)
    assert report.tensor_core_share > 0.25
    assert ("tf32" in report.reasons) == (torch.cuda.get_device_capability()[0] >= 8)


def test_a_small_batch_leaves_the_gpu_waiting(cuda):
    report = mp.audit(nn.LSTM(16, 16), torch.randn(2, 1, 16), precision="fp16")
    print(report)
    assert report.safe
    assert "waits for Python" in report.reasons["batch"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_padding_in_a_transformer_is_no_drift(gpu):  # A default device would turn its fast path off.
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2).cuda()
    x, padding = torch.randn(2, 16, 64).cuda(), (torch.arange(16) >= torch.tensor([[16], [9]])).cuda()
    report = mp.audit(model, {"src": x, "src_key_padding_mask": padding}, precision="fp16")
    print(report)
    assert report.safe


def test_an_overflow_is_mended_and_the_gpus_generator_is_left_alone(cuda):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64)), torch.randn(32, 64)
    model[1].weight.data *= 2e5
    model.register_forward_hook(lambda _, __, y: y + torch.rand(y.shape, device=y.device))
    before = torch.cuda.get_rng_state()
    report = mp.audit(model, x, precision="fp16")
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert report.keep_fp32 == ["1"]
    assert mp.cast(model, Policy("fp16", keep_fp32=report.keep_fp32))(x).isfinite().all()

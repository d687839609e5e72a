"""The import names, and the small tools under them."""

import importlib
import math
import sys
import types

import pytest
import torch
from torch import nn

import mpcore
from mpcore.torch import apex as layer
from mpcore.torch.apex import fp16_utils, normalization, parallel
from tests.on_torch.apex.common import assert_equal, batch, network


def test_the_names_are_taken_only_on_request():
    assert importlib.util.find_spec("apex") is None
    layer.install()
    layer.install()
    import apex.parallel.distributed
    from apex.amp import _amp_state
    from apex.normalization.fused_layer_norm import FusedLayerNorm
    from apex.parallel.LARC import LARC

    assert apex is layer
    assert apex.parallel.LARC.LARC is LARC
    assert importlib.util.find_spec("apex")
    assert apex.parallel.distributed.flat_dist_call is parallel.flat_dist_call
    assert (_amp_state, LARC, FusedLayerNorm) == (layer.amp._amp_state, parallel.LARC, normalization.FusedLayerNorm)


def test_another_apex_is_not_replaced():
    sys.modules["apex"] = other = types.ModuleType("apex")
    other.__file__ = "elsewhere/apex.py"
    with pytest.raises(mpcore.ConfigError, match="already imported"):
        layer.install()


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("from apex.optimizers import FusedLARS", ImportError, "FusedLARS.*torch.optim"),
        ("from apex.contrib.xentropy import SoftmaxCrossEntropyLoss", ImportError, "xentropy.*cross_entropy"),
        ("import apex.optimizers.fused_lans", ImportError, "fused_lans.*from_rule"),
        ("from apex.fp16_utils import prep_param_lists", ImportError, "prep_param_lists.*FP16_Optimizer"),
        ("from apex.fp16_utils import BN_convert_float", ImportError, "BN_convert_float.*network_to_half"),
        ("from apex import transformer", ImportError, "apex.transformer.*Megatron"),
        ("import amp_C; amp_C.multi_tensor_adam", AttributeError, "multi_tensor_adam.*FusedAdam"),
        ("import apex; apex.amp.unheard_of", AttributeError, "unheard_of.*mpcore.torch"),
    ],
)
def test_anything_else_names_its_replacement(code, error, message):
    layer.install()
    with pytest.raises(error, match=message) as caught:
        exec(code, {})
    assert isinstance(caught.value, mpcore.Error)


def test_the_multi_tensor_operations(device):
    layer.install()
    import amp_C
    import apex_C
    from apex.multi_tensor_apply import multi_tensor_applier as apply

    flag = torch.zeros(1, dtype=torch.int32, device=device)
    xs = [torch.tensor([[3e-9, 0]], device=device), torch.tensor(4e-9, device=device)]
    views = apex_C.unflatten(flat := apex_C.flatten(xs).half(), xs)
    apply(amp_C.multi_tensor_scale, flag, [xs, views], 1e13)
    assert flat.tolist() == [30000, 0, 40000]
    total, each = apply(amp_C.multi_tensor_l2norm, flag, [views], True)
    apply(amp_C.multi_tensor_axpby, flag, [views, views, xs], 1.0, 2.0, -1)
    assert (total.tolist(), each.tolist(), xs[1].item(), flag.item()) == ([50000], [30000, 40000], 120000, 0)
    for bad in (math.inf, math.nan):
        flat[0] = bad
        apply(amp_C.multi_tensor_scale, flag.zero_(), [views, xs], 1.0)
        assert flag.item() == 1


def test_a_network_in_half_keeps_its_batch_norms_and_apexs_keys():
    model = fp16_utils.network_to_half(network())
    assert [model.state_dict()[f"1.{layer}.bias"].dtype for layer in "013"] == [torch.half, torch.float, torch.half]
    torch.testing.assert_close(model(batch(0)).float(), network()(batch(0)), rtol=0, atol=0.01)
    assert fp16_utils.to_python_float(torch.tensor([2.0])) == 2


def test_fp16_model_keeps_apexs_keys_and_casts_only_floats():
    model = fp16_utils.FP16Model(network())
    assert [model.state_dict()[f"network.{k}.bias"].dtype for k in "013"] == [torch.half, torch.float, torch.half]
    torch.testing.assert_close(model(input=batch(0)).float(), network()(batch(0)), rtol=0, atol=0.01)
    table = nn.Embedding(5000, 2)
    expected = table.weight[4097].half()  # fp16 has no 4097.
    assert_equal(fp16_utils.FP16Model(table)(torch.tensor(4097)), expected)


def test_the_layers_equal_torchs():
    x, expected = torch.randn(3, 5, 4), network()(batch(0))
    assert_equal(normalization.FusedLayerNorm(4)(x), nn.LayerNorm(4)(x))
    assert_equal(normalization.MixedFusedRMSNorm(4)(x.half()), nn.RMSNorm(4, 1e-5)(x.half().float()))
    assert_equal(parallel.SyncBatchNorm(4, channel_last=True, fuse_relu=True)(x), nn.BatchNorm1d(4)(x.mT).mT.relu())
    model = parallel.convert_syncbn_model(network())
    assert isinstance(model[1], nn.SyncBatchNorm)
    assert_equal(model(batch(0)), expected)

"""What an old PyTorch gets wrong without a word. It is here so that it runs on the oldest that the package admits."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh

import mpcore.torch as mp
from mpcore import Policy
from tests.on_torch.ranks import Net, assert_equal, batch, launch, whole

pytestmark = pytest.mark.skipif(torch.__version__ >= "2.11", reason="tests/on_torch covers this at length")


def test_a_compiled_model_keeps_each_layers_precision():
    plain, model, x = Net(), Net(), batch(0)
    opt = mp.wrap(model, torch.optim.SGD(model.parameters()), precision=Policy("bf16", keep_fp32="5"))
    with torch.autocast("cpu", torch.bfloat16):
        hidden = nn.Sequential(*list(plain)[:5])(x)
    compiled = torch.compile(lambda x: opt.scale([model(x)]), backend="eager", fullgraph=True)
    assert_equal(compiled(x), [plain[5](hidden.float())])


def gradient_of_a_shard():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(1, 2, bias=False), mesh=init_device_mesh("cpu", (2,)))
    mp.wrap(model, torch.optim.SGD(model.parameters()), precision="bf16")
    model(torch.tensor([[1.0, 3.0][distributed.get_rank()]])).sum().backward()
    return whole(model.weight.grad).tolist()


def test_fsdp2_averages_its_gradients():
    assert launch(2, gradient_of_a_shard) == [[[2], [2]]] * 2

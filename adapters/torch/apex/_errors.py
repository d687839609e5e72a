"""mpcore's errors in the types that apex raised, and what replaces the parts of apex that are not here."""

import dis
import sys
from collections.abc import Callable
from typing import Any

from mpcore._errors import ConfigError, Error


class AmpError(ConfigError, RuntimeError):
    """A set-up that apex refused too."""


class AmpTypeError(AmpError, TypeError):
    """An argument of the wrong kind."""


class NotImported(Error, ModuleNotFoundError):
    """A part of apex that is not here, met in an import."""


class NotFound(Error, AttributeError):
    """A part of apex that is not here, met as an attribute."""


_RULE = "a rule of your own (mpcore.rules.rule) with mpcore.torch.from_rule"
_HALF = "apex.fp16_utils.network_to_half"
_REPLACEMENTS = {  # By a piece of the name, in lower case and without underscores. The first match counts.
    "adagrad": "apex.optimizers.FusedAdagrad",
    "novograd": "apex.optimizers.FusedNovoGrad",
    "distributedfused": "torch.distributed.fsdp.fully_shard with mpcore.torch.wrap",
    "lamb": "apex.optimizers.FusedLAMB",
    "adam": "apex.optimizers.FusedAdam",
    "sgd": "apex.optimizers.FusedSGD",
    "fp16optimizer": "apex.fp16_utils.FP16_Optimizer",
    "convertnetwork": _HALF,
    "convertmodule": _HALF,
    "convertfloat": _HALF,
    "tofp16": _HALF,
    "l2norm": "amp_C.multi_tensor_l2norm",
    "clipgrad": "torch.nn.utils.clip_grad_norm_",
    "fp16utils": "apex.fp16_utils.FP16_Optimizer, which keeps the masters and the loss scale",
    "amp.lists": "amp.register_float_function or register_half_function",
    "xentropy": "torch.nn.functional.cross_entropy",
    "attn": "torch.nn.functional.scaled_dot_product_attention",
    "fmha": "torch.nn.functional.scaled_dot_product_attention",
    "sparsity": "torch.sparse.to_sparse_semi_structured",
    "batchnorm": "apex.parallel.SyncBatchNorm",
    "groupbn": "apex.parallel.SyncBatchNorm",
    "norm": "the layers of apex.normalization or torch.nn",
    "transformer": "Megatron Core, or torch.distributed.tensor.parallel",
    "rnn": "torch.nn.LSTM or torch.nn.GRU",
    "mlp": "torch.nn.Linear, under torch.compile",
    "dense": "torch.nn.Linear, under torch.compile",
    "reparameterization": "torch.nn.utils.parametrizations",
    "prof": "torch.profiler",
    "multiproc": "torchrun",
    "optimizers": f"torch.optim, or {_RULE}",
    "parallel": "torch.distributed",
    "ampc": "torch's foreach operations",
    "contrib": "the matching layer of torch.nn, under torch.compile",
}


def explain(name: str) -> str:
    plain = name.lower().replace("_", "")
    instead = next((x for piece, x in _REPLACEMENTS.items() if piece in plain), "the native API, mpcore.torch")
    return f"{name} is not part of mpcore's apex layer. Use {instead}. See docs/apex.md."


def absent(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which names the replacement for whatever the module lacks."""

    def refuse(name: str) -> Any:
        # `from ... import` would drop the message of an AttributeError, and `hasattr` lets no other error pass.
        caller = sys._getframe(1)
        importing = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
        raise (NotImported if importing else NotFound)(explain(f"{module}.{name}"))

    return refuse

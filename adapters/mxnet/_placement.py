"""Applying a policy to a net: the dtype of each parameter, and the casts of the forward pass."""

from collections.abc import Iterable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter

from mpcore._errors import ConfigError, listing, show, warn
from mpcore._policy import Policy, kept_paths
from mpcore.mxnet import _autocast
from mpcore.mxnet._modules import checked_net, is_buffer, norm_parameters, parameter_names, walk
from mpcore.mxnet._tensors import DTYPES, classic, precision
from mpcore.mxnet._weight import Weight

_ROUNDS_TO_INFINITY = 65520


class Placement:
    """The dtypes that a policy gives to a net's parameters."""

    def __init__(self, net: Block, policy: Policy) -> None:
        if policy.dtype not in DTYPES:
            raise ConfigError(
                f"precision: expected 'fp16' or 'fp32', found {show(policy.dtype)}, which MXNet 1.9 cannot train in. "
                "A run that was saved in it loads in either of those."
            )
        self.net, self.policy, self.names = checked_net(net), policy, parameter_names(net)
        blocks = list(walk(net))
        kept = kept_paths(policy, [path for path, _ in blocks[1:]] + [n for each in self.names.values() for n in each])
        self._kept = {parameter for parameter, each in self.names.items() if not kept.isdisjoint(each)}
        self._norms = {parameter for _, block in blocks for parameter in norm_parameters(block)}

    def dtype(self, parameter: Parameter) -> Any:
        if parameter not in self.names or is_buffer(parameter) or not precision(parameter.dtype):
            return parameter.dtype
        sparse = parameter._grad_stype != "default"  # MXNet makes no sparse gradients in fp16.
        wide = self.policy.master == "param" or sparse or parameter in self._kept or parameter in self._norms
        return np.float32 if wide else DTYPES[self.policy.dtype]

    def apply(self, weights: Iterable[Weight]) -> None:
        overflowed = []
        with mx.autograd.pause():
            for weight in weights:
                parameter, dtype = weight.parameter, self.dtype(weight.parameter)
                if precision(dtype) == "fp16" and not weight.is_half and _overflows(parameter):
                    overflowed.append(self.names[parameter][0])
                weight.convert(dtype)
        halves = (
            p for p in self.names if precision(p.dtype) == precision(self.dtype(p)) == "fp16" and not is_buffer(p)
        )
        _autocast.install(self.net, next(halves, None), self._kept)
        if overflowed:
            warn(f"{listing(overflowed)} hold values beyond fp16's range. Name them in Policy(keep_fp32=...).")


def _overflows(parameter: Parameter) -> bool:
    return bool(parameter._data and classic(parameter._data[0]).abs().max().asnumpy() >= _ROUNDS_TO_INFINITY)

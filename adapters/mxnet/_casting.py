"""Applying a policy to a net: the dtype of each parameter, and the casts of the forward pass."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, SymbolBlock

from mpcore._access import Access
from mpcore._errors import CheckpointError, ConfigError, show
from mpcore._policy import Policy, kept_paths
from mpcore.mxnet import _autocast
from mpcore.mxnet._modules import (
    checked_net,
    is_buffer,
    is_stock,
    layer_parameters,
    multiplies,
    norm_parameters,
    own_parameters,
    parameter_names,
    refuse_lent,
    shape_of,
    standing_in,
    walk,
)
from mpcore.mxnet._tensors import DTYPES, check_range, is_half, precision, without_halves
from mpcore.mxnet._training import Training
from mpcore.mxnet._weight import Weight, reduce_exactly

_SMALL = 2**16  # Up to this size a parameter that no layer reads saves too little to risk its digits.


class Casting:
    """What a policy makes of a net's parameters."""

    def __init__(self, net: Block, policy: Policy, *, training: bool) -> None:
        if policy.dtype not in DTYPES:
            raise ConfigError(
                f"precision: expected 'fp16' or 'fp32', found {show(policy.dtype)}, which MXNet 1.9 cannot train in. "
                "A run that was saved in it loads in either of those."
            )
        self.net, self.names = checked_net(net), parameter_names(net)
        refuse_lent(self.names, "wrap" if training else "A cast of the net itself, and not of a copy,")
        self._policy, self._training = policy, training
        paths, self._blocks = zip(*walk(net), strict=True)
        kept = kept_paths(policy, [*paths[1:], *(name for each in self.names.values() for name in each)])
        free = {
            p for p, each in self.names.items() if kept.isdisjoint(each) and precision(p.dtype) and not is_buffer(p)
        }
        free = free if policy.dtype == "fp16" else set()
        self._operands = free & {p for block in self._blocks if multiplies(block) for p in block._reg_params.values()}
        norms = {parameter for block in self._blocks for parameter in norm_parameters(block)}
        dense = {p for p in free - norms if p._grad_stype == "default"}  # MXNet makes no sparse gradients in fp16.
        worth = self._operands | {p for block in self._blocks for p in layer_parameters(block)}
        worth |= {p for p in dense if math.prod(max(n, 0) for n in shape_of(p) or ()) > _SMALL}
        self._halves = set() if training and policy.master == "param" else dense & worth

    def check(self, weights: Iterable[Weight]) -> None:
        """Refuse values that `apply` would make infinite."""
        rounded = self._operands | (self._halves & {weight.parameter for weight in weights})
        for parameter, (name, *_) in self.names.items():
            if parameter in rounded:
                check_range(name, Weight.of(parameter).known_value(), ConfigError)

    def apply(self, weights: Iterable[Weight]) -> None:
        """Change the dtypes of these `weights`, and the forward pass of the whole net."""
        own = {weight.parameter: weight for weight in weights}
        dtypes = {p: np.float16 if p in self._halves else np.float32 for p in self.names if p in own or is_buffer(p)}
        changed = {p for p, dtype in dtypes.items() if precision(p.dtype) not in (None, precision(dtype))}
        for block in self._blocks:
            if isinstance(block, SymbolBlock):
                _autocast.pin_dtypes(block, [p for p in own_parameters(block) if p in changed and not is_buffer(p)])
        with mx.autograd.pause():
            for parameter in self.names:
                weight = own.get(parameter) or Weight.of(parameter)
                if parameter in changed:
                    weight.convert(dtypes[parameter])
                weight.is_operand = parameter in self._operands
                if self._training:
                    weight.attach()
                    reduce_exactly(parameter)
        active = self._policy.dtype == "fp16" or any(map(is_half, self.names))
        _autocast.install(self.net, active=active, training=self._training)
        if (active or self._training) and is_stock(self.net, "load_parameters"):
            vars(self.net)["load_parameters"] = partial(_load_parameters, self.net)
        else:
            vars(self.net).pop("load_parameters", None)


def _load_parameters(net: Block, *args: Any, **options: Any) -> None:
    """Gluon's own, but with every value checked before the first one is set, and no signal handled in between."""
    loads: list[tuple[Parameter, tuple[Any, ...], dict[str, Any]]] = []

    def postpone(parameter: Parameter, *given: Any, **keywords: Any) -> None:
        if Weight.of(parameter).is_rounded:
            check_range(names[parameter][0], given[0], CheckpointError)
        if precision(parameter.dtype) == "fp32" and not (keywords.get("cast_dtype") or any(given[2:3])):
            given = (without_halves(given[0]), *given[1:])
        loads.append((parameter, given, keywords))

    names = parameter_names(net)
    with standing_in("_load_init", {parameter: partial(postpone, parameter) for parameter in names}):
        type(net).load_parameters(net, *args, **options)
    with Training(net).entering(Access.held):
        for parameter, given, keywords in loads:
            parameter._load_init(*given, **keywords)

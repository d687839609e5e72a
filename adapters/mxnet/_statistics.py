"""Batch statistics, which one forward pass that overflows would leave NaN for good."""

from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from mpcore.mxnet._modules import is_buffer, is_constant, norm_parameters, parameter_names, walk
from mpcore.mxnet._tensors import classic, precision


class Statistic:
    """Stands in for the parameter's `data`, to copy it when the first training pass after a step asks for it."""

    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter
        self._before: list[NDArray] = []

    def __call__(self, ctx: mx.Context | None = None) -> Any:
        parameter = self._parameter
        if not self._before and parameter._data and mx.autograd.is_training():
            with mx.autograd.pause():
                self._before = [classic(array).copy() for array in parameter._data]
        return type(parameter).data(parameter, ctx)

    def is_spoiled(self) -> bool:
        for array, before in zip(self._parameter._data or (), self._before, strict=False):
            if not (finite := np.isfinite(array.asnumpy())).all() and np.isfinite(before.asnumpy()[~finite]).any():
                return True
        return False

    def go_back(self) -> None:
        for array, before in zip(self._parameter._data or (), self._before, strict=False):
            before.copyto(classic(array))

    def forget(self) -> None:
        self._before = []


def watch(net: Block) -> list[Statistic]:
    """The net's buffers, and whatever else its norms keep without a gradient. All trainers share them."""
    norms = {p for _, block in walk(net) for p in norm_parameters(block) if p.grad_req == "null"}
    watched = (p for p in parameter_names(net) if (is_buffer(p) or p in norms) and not is_constant(p))
    return [vars(p).setdefault("data", Statistic(p)) for p in watched if precision(p.dtype) == "fp32"]


def forget(parameter: Parameter) -> None:
    """After a load, the values from before it are none to go back to."""
    if isinstance(statistic := vars(parameter).get("data"), Statistic):
        statistic.forget()


def mend(statistics: Sequence[Statistic]) -> None:
    """At a step: if any is no longer finite, all go back to where they were after the last one."""
    spoiled = any(statistic.is_spoiled() for statistic in statistics)
    for statistic in statistics:
        if spoiled:
            statistic.go_back()
        statistic.forget()

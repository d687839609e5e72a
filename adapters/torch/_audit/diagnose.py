"""The passes of `opt.diagnose`."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpcore import _diagnosis
from mpcore._diagnosis import Diagnosis, Fault, Pass
from mpcore._dtypes import Array
from mpcore._errors import ConfigError, show
from mpcore._policy import Policy
from mpcore.torch._audit import mend
from mpcore.torch._audit.origin import Trace, nodes_behind
from mpcore.torch._audit.products import Products, share_of
from mpcore.torch._audit.sandbox import SCALED, Restart, Sandbox
from mpcore.torch._audit.watching import follow
from mpcore.torch._base.tensors import widened
from mpcore.torch._model import autocast
from mpcore.torch._model.casting import Casting
from mpcore.torch._step.engine import Engine
from mpcore.torch._weights.weight import weights_of


def diagnose(engine: Engine, closure: Callable[[], Tensor]) -> Diagnosis:
    if not callable(closure):
        raise ConfigError(f"closure: expected a function that computes the loss, found {show(type(closure))}.")
    return _diagnosis.diagnose(_Passes(engine, closure), engine.policy, engine.progress.scaler.scale)


class _Passes:
    def __init__(self, engine: Engine, closure: Callable[[], Tensor]) -> None:
        self._engine, self._closure, self._roots = engine, closure, [engine.model]
        named = (pair for inner in engine.current_inners() for pair in zip(inner.names, inner.parameters, strict=True))
        self._trained = {name: parameter for name, parameter in named if parameter.requires_grad}
        self._fault: Callable[..., Fault | None] | None = None  # It knows the first pass in fp32.

    def in_fp32(self, jitter: float = 0.0) -> Pass:
        found, trace = self._run(None, 1.0, jitter)
        if not found.gradients:
            raise ConfigError("diagnose: the closure's loss depends on no parameter that this optimizer trains.")
        self._fault = self._fault or partial(Trace.fault, fp32=trace, fp32_is_finite=found.is_finite)
        return found

    def mixed(self, policy: Policy, scale: float) -> Pass:
        found, trace = self._run(policy, scale)
        assert self._fault
        return found if found.error else found._replace(fault=self._fault(trace, is_finite=found.is_finite))

    def parts(self, path: str) -> Mapping[str, int]:
        return mend.parts(self._engine.model, path)

    def _run(self, policy: Policy | None, scale: float, jitter: float = 0.0) -> tuple[Pass, Trace]:
        model, casting = self._engine.model, None
        wide = None if policy is None else set[Tensor]()
        if policy and policy != self._engine.policy:  # As `wrap` would have it, which leaves frozen weights alone.
            with warnings.catch_warnings(action="ignore"):
                casting = Casting(model, policy)
            wide = {p for p in weights_of(model) if p.requires_grad and casting.dtype(p) is torch.float32}
            wide.update(buffer for module in casting.fp32_modules for buffer in module.buffers(recurse=False))
        with Sandbox(self._engine, self._roots, wide, jitter) as sandbox:
            sandbox.open()
            if casting:
                warnings.simplefilter("ignore")  # The run's own policy has had its say.
                sandbox.enter_context(autocast.suspended(model))
                casting.set_modes()
            trace = Trace(sandbox)
            for handle in follow(model, trace.enter, trace.leave):
                sandbox.enter_context(handle)
            try:
                return self._differentiate(sandbox, trace, scale, is_trial=bool(casting)), trace
            except Restart:
                pass
            except RuntimeError as error:
                # Filling an fp16 tensor with -1e9 is a finding, and so is a trial whose dtypes do not fit.
                is_finding = casting or (policy and "without overflow" in str(error))
                if not is_finding or isinstance(error, torch.OutOfMemoryError):
                    raise
                fault = Fault(trace.running[-1], in_output=True, in_fp32=False) if trace.running else None
                return Pass(math.nan, {}, 0.0, fault, show(error, 300)), trace
        return self._run(policy, scale, jitter)

    def _differentiate(self, sandbox: Sandbox, trace: Trace, scale: float, *, is_trial: bool) -> Pass:
        with Products() as mode:  # Around both halves, since a recomputation must take the same operations.
            loss = _checked(sandbox.run(self._closure))
            products, inputs = list(mode.products), self._inputs(sandbox, loss)
            trace.end_forward(loss)
            if loss.isfinite() or not is_trial:
                torch.autograd.backward(autocast.widen(loss) * scale, inputs=inputs)
        gradients = {name: _unscaled(p.grad, scale) for name, p in self._trained.items() if p.grad is not None}
        return Pass(loss.item(), gradients, share_of([each for each in products if each.half], products))

    def _inputs(self, sandbox: Sandbox, loss: Tensor) -> list[Tensor] | None:
        """The `inputs` of a backward pass that touches stand-ins alone. Reentrant checkpointing allows no such list."""
        nodes, trained = list(nodes_behind(loss)), list(self._trained.values())
        if any(SCALED in node.metadata for node in nodes):
            raise ConfigError("diagnose: the closure returns a scaled loss. Return it without opt.scale.")
        is_reentrant = any("CheckpointFunction" in node.name() for node in nodes) or not trained
        leaves = {node.variable for node in nodes if hasattr(node, "variable")} - sandbox.shown.keys()
        if not leaves.isdisjoint(sandbox.shown[p].own for p in (sandbox.shown if is_reentrant else trained)):
            raise ConfigError(
                "diagnose: the closure's loss depends on a tensor that the model computed earlier. Run the whole "
                "forward pass inside the closure, or detach that tensor."
            )
        for leaf in leaves if is_reentrant else ():
            sandbox.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        return None if is_reentrant else trained


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        found = "None" if loss is None else f"a {show(type(loss).__name__)}"
    elif loss.numel() != 1 or not loss.is_floating_point():
        found = f"{loss.dtype} of shape {tuple(loss.shape)}"
    elif loss.grad_fn is None:
        found = "a tensor with no graph, as after detach or under no_grad"
    else:
        return loss
    raise ConfigError(f"diagnose: expected the closure to return the loss, one number with its graph, found {found}.")


def _unscaled(gradient: Tensor, scale: float) -> Array:
    dense = widened(gradient).to_dense().resolve_conj()
    values: Array = (torch.view_as_real(dense) if dense.is_complex() else dense).div(scale).flatten().cpu().numpy()
    return values

"""Applying a policy to a model: the dtype of each parameter, and how each module runs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from mpcore._errors import ConfigError, beyond_fp16, show
from mpcore._policy import Policy
from mpcore.torch._base import internals
from mpcore.torch._base.modules import (
    declared_fp32,
    entry_points,
    fp32_parts,
    is_norm,
    multiplies,
    parameter_names,
    small_parameters,
    walk,
)
from mpcore.torch._base.shards import is_sharded, local
from mpcore.torch._base.tensors import DTYPES, HALF, PRECISIONS, exceeds_fp16, is_plain
from mpcore.torch._model import autocast, fsdp, old_hooks
from mpcore.torch._model.scout import Scout
from mpcore.torch._weights.load_hook import listen
from mpcore.torch._weights.weight import ROUNDED_BY_LOAD, Weight, weight_of


class Casting:
    """The dtypes that a policy gives to a model's parameters."""

    spares = True  # Whether small parameters, and those that the model's library names, stay in fp32.

    def __init__(self, model: nn.Module, policy: Policy) -> None:
        self.model, self.policy = model, policy
        fsdp.expose_parameters(model)
        self.names = parameter_names(model)
        self.sharded = any(map(is_sharded, self.names))  # Then the fp32 parameters are the masters.
        self.kept, self.fp32_modules = fp32_parts(model, policy)
        self._declared: set[Tensor] = set()
        if self.spares and policy.master != "param" and not self.sharded:
            self._declared = declared_fp32(model, policy.dtype)
            self.kept |= self._declared | small_parameters(model)

    @classmethod
    def for_inference(cls, model: nn.Module, policy: Policy) -> Self:
        """One that rounds, whatever the policy's master."""
        return cls(model, replace(policy, master="copy"))

    def dtype(self, parameter: Tensor) -> torch.dtype:
        # A parameter outside the model is used outside autocast, so it stays as its user made it.
        if parameter not in self.names or parameter.dtype not in PRECISIONS or is_sharded(parameter):
            return parameter.dtype
        rounded = self.policy.master != "param" and not self.sharded and parameter not in self.kept
        return DTYPES[self.policy.dtype] if rounded else torch.float32

    def check(self, parameters: Iterable[Tensor], *, training: bool = False) -> None:
        """Refuse what `round` could not finish, or for `training` what `for_training` could not."""
        if training and self.sharded:
            fsdp.check_gathering(self.model, DTYPES[self.policy.dtype], self.fp32_modules, self.names)
        under_ddp = {
            parameter
            for module in self.model.modules()
            if isinstance(module, nn.parallel.DistributedDataParallel)
            for parameter in module.parameters()
        }
        overflowing = []
        for parameter in parameters:
            name = show(path := self.names.get(parameter, ["a parameter outside the model"])[0])
            if nn.parameter.is_lazy(parameter):
                raise ConfigError(f"{name} has no shape yet. Run the model once, then call this.")
            if training and is_sharded(parameter) and is_plain(local(parameter)):
                fsdp.check_shard(path, parameter)
            elif not is_plain(parameter):
                raise ConfigError(
                    f"{name}: expected a dense tensor in memory, found a {type(parameter.data).__name__} with "
                    f"{parameter.layout} on {parameter.device}. Meta parameters are not supported, and "
                    "sharded ones only by wrap, save and load."
                )
            if parameter in under_ddp and self.dtype(parameter) is not parameter.dtype:
                raise ConfigError(
                    f"{name} would change its dtype inside DistributedDataParallel, whose buckets are already "
                    "built. Wrap the model first, and then put it into DistributedDataParallel."
                )
            rounds = self.dtype(parameter) is torch.float16 and (parameter.requires_grad or not training)
            overflowing += [path] if rounds and exceeds_fp16(parameter) else []
            if (
                training
                and vars(parameter).get(ROUNDED_BY_LOAD) == internals.version(parameter)
                and parameter.requires_grad
            ):
                raise ConfigError(
                    f"{name} was loaded while it was 16 bits wide, which rounded away what the run had learnt in its "
                    "lower bits. Wrap first and then load, or call model.float() before loading."
                )
        if overflowing:
            raise beyond_fp16(overflowing, ConfigError)

    def round(self, parameters: Iterable[Tensor]) -> None:
        """Give `parameters` their dtypes, for inference. Those that have masters keep them."""
        self._convert([weight_of(parameter) or Weight(parameter) for parameter in parameters], None)
        listen(self.model)

    def for_training(self, weights: Sequence[Weight], *, keep_dtypes: bool) -> None:
        """Give `weights` their dtypes and their masters. Frozen ones stay as they are."""
        self._convert([w for w in weights if w.parameter.requires_grad and not keep_dtypes], self.policy.master)
        for weight in weights:
            weight.convert(weight.parameter.dtype, self.policy.master)
            weight.match_parameter()
        fsdp.mend_averaging(self.model)
        listen(self.model)

    def set_modes(self, *, widens: bool = True) -> None:
        """Make the model compute in the policy's dtype, in place of whatever it was set to before."""
        dtype, wholes = DTYPES[self.policy.dtype], set(entry_points(self.model))
        rounded = self.policy.master != "param"
        scout = Scout() if rounded and self.spares and not self.sharded else None
        for module in dict.fromkeys(module for _, module in walk(self.model)):
            if isinstance(module, torch.jit.ScriptModule):
                continue
            old_hooks.remove(module)
            if isinstance(module, nn.TransformerEncoder):
                # Its nested tensors fail under autocast, and it looks only for CUDA's before it makes them.
                own = vars(module).setdefault("_nested_in_fp32", getattr(module, "use_nested_tensor", False))
                module.use_nested_tensor = own and dtype is torch.float32
            outputs: Any = "never" if not widens else "always" if module in wholes else "outermost"
            fp32 = module in self.fp32_modules or self._is_declared(module)
            table = self._table(module) if rounded else None
            mode = autocast.Mode(dtype, outputs, fp32, _inputs(module, rounded), rounded, table)
            autocast.set_mode(module, None if dtype is torch.float32 else mode, scout)

    def _is_declared(self, module: nn.Module) -> bool:
        """Then it computes in fp32, as its library has it do. Frozen weights that came in 16 bits cannot."""
        parameters = list(module.parameters()) if self._declared else []
        return bool(parameters) and all(p in self._declared and p.dtype is torch.float32 for p in parameters)

    def _table(self, module: nn.Module) -> Any:
        halves = [parameter for parameter in module.parameters(recurse=False) if self.dtype(parameter) in HALF]
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return "layer" if halves or self.sharded else None
        return "bare" if any(parameter.ndim <= 2 for parameter in halves) and not multiplies(module) else None

    def _convert(self, weights: Iterable[Weight], kind: str | None) -> None:
        changed = set()
        for weight in weights:
            parameter, dtype = weight.parameter, self.dtype(weight.parameter)
            if dtype is not parameter.dtype:
                weight.convert(dtype, kind)
                changed.add(parameter)
        for _, module in walk(self.model):
            own = list(module.parameters(recurse=False))
            if isinstance(module, nn.RNNBase) and changed.intersection(own):
                module.flatten_parameters()
            if (is_norm(module) or module in self.fp32_modules or hasattr(module, "weight_u")) and not any(
                parameter.dtype in HALF for parameter in own
            ):
                for buffer in module.buffers(recurse=False):  # Of a model that came in 16 bits.
                    if buffer.dtype in HALF:
                        buffer.data = buffer.data.float()


def _inputs(module: nn.Module, rounded: bool) -> Any:
    """The cast that a layer needs because autocast does not cover it on every device."""
    if is_norm(module):  # Only batch norms take 16-bit inputs with fp32 weights everywhere.
        own = list(module.parameters(recurse=False))
        # PyTorch's own take no fp32 input beside 16-bit weights on a CPU.
        mixes = isinstance(module, nn.LayerNorm | nn.GroupNorm) and any(p.dtype in HALF and p.is_cpu for p in own)
        return "weights" if own and (rounded or mixes) and not isinstance(module, internals.BatchNorm) else None
    if isinstance(module, nn.RNNBase):  # It picks its kernel by the input's dtype, before autocast changes that.
        return "autocast"
    return "weights" if isinstance(module, nn.Bilinear | nn.EmbeddingBag) else None

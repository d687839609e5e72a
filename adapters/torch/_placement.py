"""Applying a policy to a model: the dtype of each parameter, and the hooks for the forward pass."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mpcore._errors import ConfigError, listing, show, warn
from mpcore._policy import Policy
from mpcore.torch import _autocast, _engines
from mpcore.torch._listener import announce, weights_of
from mpcore.torch._modules import fp32_parts, is_norm, parameter_names, walk
from mpcore.torch._shards import is_sharded, local
from mpcore.torch._tensors import DTYPES, HALF, PRECISIONS, is_plain
from mpcore.torch._weight import Weight


class Placement:
    """The dtypes that a policy gives to a model's parameters."""

    def __init__(self, model: nn.Module, policy: Policy) -> None:
        self.model, self.policy = model, policy
        _engines.expose_parameters(model)
        self.names = parameter_names(model)
        self.sharded = any(map(is_sharded, self.names))  # Then the fp32 parameters are the masters.
        self._kept, self._fp32_modules = fp32_parts(model, policy)

    def dtype(self, parameter: Tensor) -> torch.dtype:
        # A parameter outside the model is used outside autocast, so it stays as its user made it.
        if parameter not in self.names or parameter.dtype not in PRECISIONS or is_sharded(parameter):
            return parameter.dtype
        rounded = self.policy.master != "param" and not self.sharded and parameter not in self._kept
        return DTYPES[self.policy.dtype] if rounded else torch.float32

    def check(self, parameters: Iterable[Tensor], *, shards: bool = False) -> None:
        """Refuse what `apply` could not finish, or with `shards` what `track` could not."""
        if shards and self.sharded:
            _engines.check_gathering(self.model, DTYPES[self.policy.dtype], self._fp32_modules, self.names)
        under_ddp = {
            parameter
            for module in self.model.modules()
            if isinstance(module, nn.parallel.DistributedDataParallel)
            for parameter in module.parameters()
        }
        for parameter in parameters:
            name = show(path := self.names.get(parameter, ["a parameter outside the model"])[0])
            if nn.parameter.is_lazy(parameter):
                raise ConfigError(f"{name} has no shape yet. Run the model once, then call this.")
            if shards and is_sharded(parameter) and is_plain(local(parameter)):
                _engines.check_shard(path, parameter)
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

    def apply(self, parameters: Iterable[Tensor]) -> None:
        """Round `parameters` for inference. Those that have masters keep them."""
        known = weights_of(self.model)
        self._convert((known.get(parameter) or Weight(parameter) for parameter in parameters), None)

    def track(self, parameters: Iterable[Tensor], *, keep_dtypes: bool) -> dict[Tensor, Weight]:
        """Round `parameters` for training. Frozen ones stay as they are."""
        known = weights_of(self.model)
        weights = {parameter: known.get(parameter) or Weight(parameter) for parameter in parameters}
        trained = (weight for weight in weights.values() if weight.parameter.requires_grad and not keep_dtypes)
        self._convert(trained, self.policy.master)
        for weight in weights.values():
            weight.convert(weight.parameter.dtype, self.policy.master)
            weight.follow()
        announce(self.model, weights)
        return weights

    def install_hooks(self) -> None:
        _autocast.install(self.model, DTYPES[self.policy.dtype], self._fp32_modules)

    def _convert(self, weights: Iterable[Weight], kind: str | None) -> None:
        changed, overflowed = set(), []
        for weight in weights:
            parameter, dtype = weight.parameter, self.dtype(weight.parameter)
            if dtype is not parameter.dtype:
                infinite = parameter.isinf().sum() if dtype is torch.float16 else 0
                weight.convert(dtype, kind)
                changed.add(parameter)
                if dtype is torch.float16 and parameter.isinf().sum() > infinite:
                    overflowed.append(self.names[parameter][0])
        for _, module in walk(self.model):
            own = list(module.parameters(recurse=False))
            if isinstance(module, nn.RNNBase) and changed.intersection(own):
                module.flatten_parameters()
            if (is_norm(module) or module in self._fp32_modules or hasattr(module, "weight_u")) and not any(
                parameter.dtype in HALF for parameter in own
            ):
                for buffer in module.buffers(recurse=False):  # Of a model that came in 16 bits.
                    if buffer.dtype in HALF:
                        buffer.data = buffer.data.float()
        if overflowed:
            warn(
                f"{listing(overflowed)}: values beyond fp16's range of 65504 became infinite. "
                "Name these in Policy(keep_fp32=...), or use bf16."
            )

"""What `amp.initialize` does to a model: its dtypes, the casts around `forward`, and its fp32 state dict."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mpcore._errors import show
from mpcore._policy import Policy
from mpcore.torch._base import internals
from mpcore.torch._base.modules import bare, is_norm, walk
from mpcore.torch._base.tensors import HALF, map_tensors
from mpcore.torch._model.autocast import call_of
from mpcore.torch._model.casting import Casting
from mpcore.torch.apex._errors import AmpError
from mpcore.torch.apex._state import Properties, _amp_state

_parallel: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()  # Those that have run one of the models.


class ModelCasting(Casting):
    spares = False

    def __init__(self, models: Sequence[nn.Module], properties: Properties) -> None:
        _check(models)
        self._models, self._dtype = models, properties.cast_model_type
        policy = Policy(self._dtype or "fp16", master="copy" if self._dtype else "param", loss_scale=None)
        super().__init__(nn.ModuleList(models) if models[1:] else models[0], policy)
        # apex spares only batch norms. Another fp32 layer's gradient would be unscaled and cleared unlike the rest.
        spared = (internals.BatchNorm,) if properties.keep_batchnorm_fp32 else ()
        modules = [module for _, module in walk(self.model) if self._dtype in HALF and not isinstance(module, spared)]
        self._narrowed = [module for module in modules if not self.kept.isdisjoint(module.parameters(recurse=False))]
        self.kept -= {parameter for module in self._narrowed for parameter in module.parameters()}
        self.fp32_modules -= set(self._narrowed)

    def dtype(self, parameter: Tensor) -> torch.dtype:
        return super().dtype(parameter) if self._dtype else parameter.dtype

    def finish(self, outputs: torch.dtype | None) -> None:
        """Round what no optimizer has rounded, and set up the forward pass."""
        self.round([parameter for parameter in self.names if self.dtype(parameter) is not parameter.dtype])
        for module in self._narrowed:
            if any(buffer.is_floating_point() for buffer in module.buffers()):
                module.to(self._dtype)  # Statistics, or a spectral norm's vectors, must match the weights.
                if is_norm(module):
                    module.register_forward_pre_hook(_like_weights)
        if self._dtype:
            self.set_modes(widens=False)
        for _, module in walk(self.model) if self._dtype in HALF else ():
            has_own = any(True for _ in module.parameters(recurse=False))
            if has_own and not _is_scripted(module) and _widen_saved not in internals.save_hooks(module).values():
                module.register_state_dict_post_hook(_widen_saved)
        for model in map(bare, self._models):
            if not _is_scripted(model) and _note_parallel not in internals.forward_hooks(model)[0][0].values():
                model.register_forward_pre_hook(_note_parallel)
            if isinstance(earlier := vars(model).get("forward"), Forward):
                earlier.remove_casts()
            if self._dtype or outputs:
                Forward(model, self._dtype, outputs or torch.float32).install()


class Forward:
    """A model's `forward`, with its inputs and outputs cast. It is no closure, so that the model can be copied."""

    def __init__(self, module: nn.Module, inputs: torch.dtype | None, outputs: torch.dtype) -> None:
        self._module, self._inputs, self._outputs = module, inputs, outputs
        self._own = module.forward if _is_scripted(module) else vars(module).get("forward")

    @property
    def __wrapped__(self) -> Any:
        return self._own or type(self._module).forward.__get__(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._inputs:
            args, kwargs = cast_floats((args, kwargs), self._inputs)
        return cast_floats(self.__wrapped__(*args, **kwargs), self._outputs)

    def install(self) -> None:
        vars(self._module).update({"forward": self, internals.REPLICATE: self._replica})

    def remove_casts(self) -> None:
        del vars(self._module)["forward"], vars(self._module)[internals.REPLICATE]
        if self._own:
            vars(self._module)["forward"] = self._own

    def _cast_outputs(self, module: nn.Module, args: Any, output: Any) -> Any:
        """Older pickles have this as a hook."""
        return output

    def _replica(self) -> nn.Module:
        call = call_of(self._module)
        replica = call.replicate() if call else getattr(type(self._module), internals.REPLICATE)(self._module)
        del vars(replica)["forward"]
        vars(replica)["forward"] = Forward(replica, self._inputs, self._outputs)
        return replica


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """Through containers, which keep their types, and through the `to` method of a batch class."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if type(value) in (list, tuple):
        return type(value)(cast_floats(item, dtype) for item in value)
    if type(value) is dict:
        return {key: cast_floats(item, dtype) for key, item in value.items()}
    is_container = isinstance(value, (tuple, list)) or hasattr(value, "keys") or hasattr(value, "__dataclass_fields__")
    if not is_container and not isinstance(value, (nn.Module, np.ndarray, type)) and hasattr(value, "to"):
        return value.to(dtype)
    return map_tensors(lambda x: cast_floats(x, dtype), value)


def unsynced(parameters: Iterable[Tensor]) -> bool:
    """Whether DistributedDataParallel is under `no_sync` for any of `parameters`."""
    resting = {id(p) for each in _parallel if not each.require_backward_grad_sync for p in each.parameters()}
    return bool(resting) and not resting.isdisjoint(map(id, parameters))


def _is_scripted(module: nn.Module) -> bool:
    """Such a module takes no hooks."""
    return isinstance(module, torch.jit.ScriptModule)


def _note_parallel(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling() and (active := internals.active_ddp()) is not None:
        _parallel.add(active)


def _like_weights(module: nn.Module, args: Any) -> Any:
    return cast_floats(args, next(module.buffers()).dtype)


def _widen_saved(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    own = (*module.named_parameters("", False, False), *module.named_buffers("", False, False))
    for key in (prefix + name for name, _ in own):
        value = state_dict.get(key)
        if isinstance(value, Tensor) and value.dtype in HALF and not isinstance(value, nn.Parameter):
            state_dict[key] = value.float()


def _check(models: Sequence[nn.Module]) -> None:
    for model in models:
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            name = type(model).__name__
            raise AmpError(f"The model is already in {name}. Call amp.initialize first, and then {name}.")
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.dtype in HALF and not _amp_state.allow_incoming_model_not_fp32:
                raise AmpError(
                    f"{show(name)}: expected fp32, found {tensor.dtype}. amp.initialize casts the model itself: "
                    "leave out model.half(), and initialize a model only once."
                )

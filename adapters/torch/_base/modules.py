"""A model's names, and which of its parts stay in fp32."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from mpcore._errors import ConfigError, show
from mpcore._policy import Policy, kept_paths
from mpcore.checkpoint.moving.names import join
from mpcore.torch._base import internals

# Wrappers whose child stands for them in names, by the name of their class: importing them all is slow.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
_NORM = re.compile(r"Norm(\dd)?(Act\dd)?$")
# Conv1D is Hugging Face's.
_PRODUCT = re.compile(r"Linear|Bilinear|_ConvNd|Conv(Transpose)?\d[dD]|(RNN|LSTM|GRU)(Cell)?(Base)?|MultiheadAttention")
_SMALL = 1 << 14  # Elements.


def checked_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model: expected a torch.nn.Module, found {show(type(model))}. Put several in an nn.ModuleDict."
        )
    return model


def bare(module: nn.Module) -> nn.Module:
    """The module inside any DDP, compile or checkpointing wrappers."""
    for cls in type(module).__mro__:
        if cls.__name__ in _WRAPPERS and (child := internals.children(module).get(_WRAPPERS[cls.__name__])):
            return bare(child)
    return module


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each bare module with its dotted path. One that is shared comes once for each path."""
    module = bare(module)
    yield path, module
    for name, child in internals.children(module).items():
        if child is not None:
            yield from walk(child, join(path, name))


def entry_points(module: nn.Module) -> Iterator[nn.Module]:
    """The whole model, or those in a mere container such as a GAN's ModuleDict."""
    module = bare(module)
    # A scripted class has no `forward` to look at.
    if not isinstance(module, torch.jit.ScriptModule) and type(module).forward is nn.Module.forward:
        for child in module.children():
            yield from entry_points(child)
    else:
        yield module


def parameter_names(model: nn.Module) -> dict[Tensor, list[str]]:
    """The names of each parameter. A tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for path, module in walk(model):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            names.setdefault(parameter, []).append(join(path, name))
    return names


def buffer_names(model: nn.Module) -> dict[Tensor, list[str]]:
    """The names of each buffer that belongs in a state dict."""
    names: dict[Tensor, list[str]] = {}
    for path, module in walk(model):
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if internals.is_persistent(module, name):
                names.setdefault(buffer, []).append(join(path, name))
    return names


def axes(module: nn.Module, name: str, rank: int) -> tuple[str, ...] | None:
    """What the axes of a layer's tensor mean, for moving it to another framework."""
    if name == "weight" and isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return ("index", "feature")
    if name == "weight" and isinstance(module, nn.Linear | internals.Convolution) and 2 <= rank <= 5:
        channels = ("in", "out") if getattr(module, "transposed", False) else ("out", "in")
        return channels + ("d", "h", "w")[5 - rank :]
    if name == "weight" and type(module).__name__ == "Conv1D" and rank == 2:  # Hugging Face's dense layer for GPT-2.
        return ("in", "out")
    if "weight" in name and isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase) and rank == 2:
        return ("out", "in")
    known = isinstance(module, nn.Linear | internals.Convolution) or is_norm(module)
    return ("out",) if known and rank == 1 else None


def is_norm(module: nn.Module) -> bool:
    """By the class's name, because most norms, such as LlamaRMSNorm, derive from none of PyTorch's."""
    named = any(_NORM.search(cls.__name__) for cls in type(module).__mro__)
    return named and not any(True for child in module.children() for _ in child.parameters())


def fp32_parts(model: nn.Module, policy: Policy) -> tuple[set[Tensor], set[nn.Module]]:
    """The parameters that stay in fp32, and the modules that also compute in it."""
    modules, names = list(walk(model)), parameter_names(model)
    kept = kept_paths(policy, [path for path, _ in modules[1:]] + [n for each in names.values() for n in each])
    parameters = {parameter for parameter, each in names.items() if not kept.isdisjoint(each)}
    regions = set()
    for path, module in modules:
        own = [join(path, name) for name, _ in module.named_parameters(recurse=False)]
        is_leaf = next(module.children(), None) is None
        # A parametrization, such as a spectral norm, mixes its weight with fp32 buffers.
        if path in kept or (is_leaf and own and kept.issuperset(own)):
            regions.add(module)
        elif isinstance(module, parametrize.ParametrizationList):
            regions.add(module)
            parameters.update(module.parameters())
        elif is_norm(module) or hasattr(module, "weight_u"):
            parameters.update(module.parameters(recurse=False))
    return parameters, regions


def small_parameters(model: nn.Module) -> set[Tensor]:
    """Those that autocast may never round, and whose rounding would save next to nothing."""
    if next(entry_points(model), None) is None:  # A mere container says nothing of how they are used.
        return set()
    multiplied = {
        parameter
        for _, module in walk(model)
        if multiplies(module)
        for name, parameter in module.named_parameters(recurse=False)
        if "weight" in name or "bias" in name
    }
    return {p for p in parameter_names(model) if not nn.parameter.is_lazy(p) and p.numel() <= _SMALL} - multiplied


def declared_fp32(model: nn.Module, dtype: str) -> set[Tensor]:
    """The parameters that Hugging Face's lists name: the strict one for both 16-bit dtypes, and the other for fp16."""
    lists = ["_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if dtype == "fp16" else [])]
    found: set[Tensor] = set()
    for _, module in walk(model):
        if globs := [glob for each in lists for glob in getattr(module, each, None) or ()]:
            pattern = re.compile("|".join(globs).replace("*", ".*"))  # It may match anywhere in a name.
            found.update(p for p, names in parameter_names(module).items() if any(map(pattern.search, names)))
    return found


def multiplies(module: nn.Module) -> bool:
    """Whether it is a layer whose weights and biases go into a product."""
    scripted = [getattr(module, "original_name", "")] if isinstance(module, torch.jit.ScriptModule) else []
    return any(map(_PRODUCT.fullmatch, [*scripted, *(cls.__name__ for cls in type(module).__mro__)]))

"""Every private name of PyTorch's that the adapter needs. None has a public form that is as fast, or any."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from types import FrameType
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

_Function = TypeVar("_Function", bound=Callable[..., Any])

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
LIBRARY = torch._C.__file__  # It is linked with PyTorch's OpenMP.
BatchNorm, Convolution = _BatchNorm, _ConvNd
DispatchMode: TypeAlias = TorchDispatchMode
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default

# Tensors. One launch serves a whole list.
foreach_copy, foreach_mul, foreach_norm = torch._foreach_copy_, torch._foreach_mul_, torch._foreach_norm
foreach_lerp = torch._foreach_lerp_
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_
version: Callable[[Tensor], int] = attrgetter("_version")  # It counts edits in place.
base: Callable[[Tensor], Tensor | None] = attrgetter("_base")  # Of a view.
sparse_indices, sparse_values = Tensor._indices, Tensor._values  # The public ones sum duplicates, in 16 bits too.
subclasses_ignored = torch._C.DisableTorchFunctionSubclass
LOCAL_TENSOR = "_local_tensor"  # A DTensor's, without the trip through autograd that `to_local` makes.


def swap_contents(a: Tensor, b: Tensor) -> None:
    """Each keeps its identity and attributes, and gets the other's memory, dtype, `.grad` and hooks.

    Setting `.data` to another dtype would make autograd drop DDP's hooks. `swap_tensors` refuses what DDP holds.
    """
    torch.clear_autocast_cache()  # It refers to tensors weakly, and those cannot be swapped.
    torch._C._swap_tensor_impl(a, b)


def become(shard: Any, other: Any) -> None:
    """Give a DTensor another's memory and dtype. Its `.data` is only its shell."""
    shard.data, shard._local_tensor, shard._spec = other, other._local_tensor, other._spec


# Autograd.
backward_task = torch._C._current_graph_task_id  # Each backward pass has its number. Outside any it is -1.
is_plain_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid  # Not `autograd.grad`, nor with `inputs`.
at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback
RUN_BACKWARD = "_engine_run_backward"  # Every backward pass goes through this function of `torch.autograd`.
tensor_hooks: Callable[[Tensor], Any] = attrgetter("_backward_hooks")
running_node = torch._C._current_autograd_node
dispatch_in_this_node = torch._C._push_on_torch_dispatch_stack  # Autograd resets the modes after each node.
is_transformed = torch._C._are_functorch_transforms_active


def gradient_dtype(node: Any, output: int) -> torch.dtype:
    dtype: torch.dtype = node._input_metadata[output].dtype
    return dtype


def slice_taken(node: Any) -> Any:
    """Where the part begins that a node's `tensor[i]` or `tensor[i:j]` took. For other nodes it is None."""
    name = type(node).__name__
    return node._saved_index if name == "SelectBackward0" else node._saved_start if name == "SliceBackward0" else None


def will_accumulate() -> bool:
    """For a parameter's own hook: whether the gradient is sure to go into `.grad`."""
    try:
        return bool(torch._C._will_engine_execute_node(running_node()))
    except (RuntimeError, TypeError):  # Under `autograd.grad`.
        return False


# Modules. PyTorch looks these methods up on the instance.
CALL, COMPILED_CALL, REPLICATE = "_call_impl", "_compiled_call_impl", "_replicate_for_data_parallel"
children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")  # A shared one under each of its names.
buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
load_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_load_state_dict_pre_hooks")
after_load_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_load_state_dict_post_hooks")
save_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_state_dict_hooks")


def parameters(module: nn.Module) -> dict[str, Any]:
    """Its own. Unlike an `attrgetter`, this can be compiled."""
    return module._parameters


def convert_own(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """As `module.half()` does, but not to its children."""
    module._apply(convert, recurse=False)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def is_replica(module: nn.Module) -> bool:
    return bool(getattr(module, "_is_replica", False))


def forward_hooks(module: nn.Module) -> list[tuple[dict[int, Any], dict[int, Any]]]:
    """The hooks before and after `forward`, each with their flags. Unpickled ones come without handles."""
    return [
        (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
        (module._forward_hooks, module._forward_hooks_always_called),
    ]


# Compiling. The public forms import Dynamo, which takes seconds.
_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
# Older Dynamo traces the class's `_call_impl`, and not the instance's, unless the instance has a `__call__` too.
NEEDS_OWN_DUNDER_CALL = RELEASE < (2, 10)


def never_compile(function: _Function, within: str = "DEFAULT") -> _Function:
    """torch.compile may inline `function`, and compile what it calls, but will not start at it.

    This only spares compilations, so a PyTorch that lacks these names does without.
    """
    with suppress(AttributeError):
        actions = _frames._FrameAction.SKIP, getattr(_frames._FrameAction, within)
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(*actions))
    return function


def never_compile_within(function: _Function) -> _Function:
    """The same, and it will not start at anything that `function` calls either."""
    return never_compile(function, "SKIP")


# Not None inside a compiled call, even in a frame that it skips.
compiler_at_work: Callable[[], object] = getattr(_frames, "get_eval_frame_callback", lambda: None)


def is_compiled(module: nn.Module) -> bool:
    return bool(getattr(module, COMPILED_CALL, None)) or hasattr(
        vars(module).get("forward"), "_torchdynamo_orig_callable"
    )


def is_backward_compiled() -> bool:
    """Whether compiled autograd runs this backward pass, which then calls nothing at its end."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(module and module.in_compiled_autograd_region)


def constant_when_compiled(function: _Function) -> _Function:
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def in_subgraph() -> bool:
    """While Dynamo traces: whether it is inside an operator such as `checkpoint`, where no mode may be entered."""
    translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return translator.output.current_tracer.parent is not None


is_tracing, is_profiling = torch._C._get_tracing_state, torch._C._autograd._profiler_enabled
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def destroy(library: Any) -> None:
    library._destroy()


def without_dispatch_key(key: str) -> Any:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)))


# Optimizers.
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
SCHEDULED = "_wrapped_by_lr_sched"  # On a `step` that only tells a scheduler that it was called.


def optimizer_hooks(optimizer: Optimizer, kind: str) -> list[Any]:
    """Of a `kind` such as "step_pre" or "load_state_dict_post". A class that skips `__init__` has none."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks", {}).values())


@contextmanager
def global_step_hooks(optimizer: Optimizer) -> Iterator[None]:
    """Run the hooks on all optimizers, around a step that PyTorch does not see."""
    for hook in _global_optimizer_pre_hooks.values():
        hook(optimizer, (optimizer,), {})
    yield
    for post_hook in _global_optimizer_post_hooks.values():
        post_hook(optimizer, (optimizer,), {})


def mark_stepped(optimizer: Any) -> None:
    optimizer._opt_called = True  # Or its scheduler warns.


# DDP and FSDP2.
DDP_IGNORED, DDP_AFTER_JOIN = "_ddp_params_and_buffers_to_ignore", "_sync_final_model"
last_joiner: Callable[[Any], int] = attrgetter("_authoritative_rank")


def active_ddp() -> Any:
    """The one whose forward pass is under way."""
    return DistributedDataParallel._active_ddp_module


def detach_ddp(ddp: Any) -> None:
    ddp._remove_autograd_hooks()


def group_store(group: Any) -> Any:
    return distributed.distributed_c10d._get_process_group_store(group)


def is_fsdp1_parameter(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def is_inside_fsdp2(module: nn.Module) -> bool:
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def fsdp2_state(module: Any) -> Any:
    """That of a module which went through `fully_shard`, and else None. Its class is slow to import."""
    return module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None


def gathered_dtype(state: Any) -> torch.dtype | None:
    dtype: torch.dtype | None = state._mp_policy.param_dtype
    return dtype


def has_gathered(state: Any) -> bool:
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return any(getattr(group, "_reset_sharded_params", True) for group in groups if group)


def calls_in(package: str) -> Iterator[FrameType]:
    """The calls under way in one of PyTorch's packages, for what it asks by the same means as a user does."""
    frame: FrameType | None = sys._getframe() if package in sys.modules else None
    while frame:
        if frame.f_globals.get("__name__", "").startswith(package):
            yield frame
        frame = frame.f_back


DCP_PRIMING = "_init_optim_state"  # The function of torch.distributed.checkpoint that steps on zero gradients.

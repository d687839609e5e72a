"""Autocast from whichever of a model's modules is called first.

`Module.__call__` looks `_call_impl` up on the instance, so that is where each module gets a stand-in. Hooks would be
slower, and PyTorch runs none after Ctrl-C. An instance `forward` would make torch.compile compile each block anew, so
only the root has one, for `model.forward(x)`.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from mpcore._errors import ConfigError
from mpcore.torch._base import internals
from mpcore.torch._base.internals import CALL, COMPILED_CALL, REPLICATE, never_compile, never_compile_within
from mpcore.torch._base.shards import is_sharded
from mpcore.torch._base.tensors import HALF, PRECISIONS, map_tensors
from mpcore.torch._model import ddp
from mpcore.torch._model.scout import Scout, explain
from mpcore.torch._weights.edits import Original
from mpcore.torch._weights.repeats import TracedLookups, mend_lookups


class Mode(NamedTuple):
    """How one module runs."""

    dtype: torch.dtype
    widens: Literal["always", "outermost", "never"] = "outermost"  # Which calls return fp32.
    fp32: bool = False  # It computes in fp32.
    inputs: Literal["weights", "autocast"] | None = None  # Whose dtype its floating inputs take.
    rounded: bool = False  # The model is to have 16-bit weights, and so cannot run with autocast off.
    table: Literal["layer", "bare"] | None = None  # It is an embedding of 16 bits, or may index a parameter as one.


class Observer(NamedTuple):
    """Holds a bound method for as long as its object lives."""

    of: Literal["forward", "backward"]  # It is called before the first, or when the second comes to an output.
    method: weakref.WeakMethod[Callable[[], None]]

    def __call__(self, *_: Any) -> None:
        if method := self.method():
            method()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.dtype: torch.dtype | None = None  # That of the model which this thread is inside.


_thread = _Thread()


class Call:
    """Stands in for the call of one module, so that the user's hooks run under autocast too."""

    def __init__(self, module: nn.Module, mode: Mode | None) -> None:
        self._module = weakref.ref(module)  # Or no model would be freed before a garbage collection.
        self.observers: list[Observer] = []  # Of its outermost calls.
        self.scout: Scout | None = None
        self._entered = False  # Whether its latest outermost call turned autocast on.
        self.set(mode)

    def set(self, mode: Mode | None) -> None:
        self.mode = mode
        plain = mode is not None and not (mode.fp32 or mode.inputs or mode.table == "layer" or mode.widens == "always")
        self._may_index = mode is not None and mode.table == "bare"
        self._passes: object = mode.dtype if mode and plain else False  # Inside such a model there is nothing to do.

    @property
    def module(self) -> Any:
        if (module := self._module()) is None:
            raise ConfigError("The model was deleted while only its `forward` was held. Keep the model in a variable.")
        return module

    # These must start no compilation of their own, or all classes of blocks would share one limit of recompiles.
    @never_compile
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        # PyTorch's `__call__` knows on which module it looked this up.
        called = module if is_dynamo_compiling() else sys._getframe(1).f_locals.get("self")
        if called is not module and (twin := self._adopt(called)):
            return twin.call(*args, **kwargs)
        if _thread.dtype is self._passes and not (self._may_index and _is_compiled()):
            return getattr(type(module), CALL)(module, *args, **kwargs)
        return self.run(getattr(type(module), CALL), (module,), args, kwargs)

    @never_compile
    def dunder_call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @never_compile
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if self.mode is None or _thread.dtype is self.mode.dtype:
            return type(module).forward(module, *args, **kwargs)
        return self.run(type(module).forward, (module,), args, kwargs)

    @never_compile
    def compiled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.run(function, (), args, kwargs)

    @never_compile
    def run(self, function: Callable[..., Any], bound: tuple[Any, ...], args: Any, kwargs: Any) -> Any:
        module, mode, outer = self.module, self.mode, _thread.dtype
        if mode is None or (_is_exporting() and not mode.rounded and not mode.fp32):
            return function(*bound, *args, **kwargs)
        if mode.table and torch.is_grad_enabled() and not _is_exporting():
            function, bound = _look_up, (mode.table, function, *bound)
        if outer is mode.dtype and mode.inputs != "autocast" and not mode.fp32 and mode.widens != "always":
            if mode.inputs:  # A norm or a table inside the model needs no more.
                args, kwargs = _cast_inputs(module, mode, False, args, kwargs)
            return function(*bound, *args, **kwargs)
        device = device_of(module, args, kwargs)
        usable = _has_autocast(device)
        enters = usable and (self._takes_over(mode, device) if outer is None else outer is not mode.dtype)
        scout = None
        if outer is None and not torch.compiler.is_compiling():
            self._announce(module)
            scout = self.scout
        fp32 = usable and (mode.fp32 or _lacks_kernel(module, mode, device, args))
        try:
            _thread.dtype = mode.dtype
            with torch.autocast(device, mode.dtype, enabled=not fp32) if enters or fp32 else nullcontext():
                if fp32 or mode.inputs:
                    args, kwargs = _cast_inputs(module, mode, fp32, args, kwargs)
                if scout and not _is_compiled():
                    with scout.following(module):
                        output = function(*bound, *args, **kwargs)
                else:
                    output = function(*bound, *args, **kwargs)
        except (RuntimeError, TypeError, ValueError) as error:
            if outer is None and mode.rounded and mode.widens != "never" and not torch.compiler.is_compiling():
                explain(error, module, mode.dtype)
            raise
        finally:
            _thread.dtype = outer
        if mode.widens == "always" or (mode.widens == "outermost" and enters):
            output = _widened(output)
        if outer is None and self.observers and not torch.compiler.is_compiling():
            self._watch(output)
        if scout and torch.is_grad_enabled():
            scout.repeats.watch(output)
        return output

    @never_compile_within
    def _adopt(self, called: object) -> "Call | None":
        """A copy of the module's `__dict__`, as accelerate makes for compiling, needs stand-ins of its own."""
        if not isinstance(called, nn.Module) or call_of(called) is not self:
            return None
        with_forward = _is_forward(vars(called).get("forward"))
        _strip(called)
        twin = call_of(_stand_in(called, self.mode, with_forward))
        assert twin
        twin.observers, twin.scout = self.observers, self.scout
        return twin

    @never_compile_within
    def _takes_over(self, mode: Mode, device: str) -> bool:
        """Whether an outermost call is to turn autocast on. The user's own autocast block may have the say."""
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device) is not mode.dtype
        blocks = _open_blocks()
        if torch.compiler.is_compiling():
            return mode.rounded or not blocks
        if internals.backward_task() == -1:
            self._entered = mode.rounded or not blocks
            return self._entered
        # Activation checkpointing recomputes inside two blocks of its own, and must get what the first pass got.
        return not blocks or (self._entered and blocks <= 2)

    @never_compile_within
    def _announce(self, module: nn.Module) -> None:
        ddp.notice()
        for observer in self.observers if module.training or torch.is_grad_enabled() else ():
            if observer.of == "forward":
                observer()

    @never_compile_within
    def _watch(self, output: Any) -> None:
        def watch(tensor: Tensor) -> Tensor:
            node: Any = tensor.grad_fn
            for observer in observers if node else ():
                node.register_prehook(observer)
            return tensor

        if observers := [observer for observer in self.observers if observer.of == "backward"]:
            map_tensors(watch, output, is_cache)

    def replicate(self) -> nn.Module:
        """DataParallel copies a module's `__dict__`, so its replica would run the original."""
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self._bare())
        return _stand_in(replica, self.mode, self._has_forward())

    def scriptable(self) -> nn.Module:
        """`torch.jit.script` must find the source of `forward`."""
        return _stand_in(self._bare(), self.mode, with_forward=False)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """Any copy or pickle of the module gets stand-ins of its own."""
        make, arguments, *rest = self._bare().__reduce_ex__(protocol)
        original = [Original(self.module)] if self.mode and self.mode.rounded else []
        return _rebuilt, (make, arguments, self.mode, self._has_forward(), *original), *rest

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.module, self.mode)  # For a class that copies its `__dict__` by itself.

    def _has_forward(self) -> bool:
        return _is_forward(vars(self.module).get("forward"))

    def _bare(self) -> Any:
        twin = object.__new__(type(self.module))
        vars(twin).update(vars(self.module))
        _strip(twin)
        return twin


class Forward(functools.partial[Any]):
    """A partial, which `torch.export` accepts. `generate` reads the signature of what it wraps."""

    @property
    def __wrapped__(self) -> Any:
        module = self.args[0].module
        return type(module).forward.__get__(module)


def _is_forward(value: object) -> bool:
    return isinstance(value, functools.partial) and value.func is Call.forward  # accelerate copies it as a plain one.


def call_of(module: nn.Module) -> Call | None:
    call = getattr(vars(module).get(CALL), "__self__", None)
    return call if isinstance(call, Call) else None


def observe(model: nn.Module, of: Literal["forward", "backward"], method: Callable[[], None]) -> None:
    observer = Observer(of, weakref.WeakMethod(method))
    for call in filter(None, map(call_of, model.modules())):
        call.observers = [*(each for each in call.observers if each.method()), observer]


def set_mode(module: nn.Module, mode: Mode | None, scout: Scout | None = None) -> None:
    """From now on `module` runs in `mode`, or with None as if mpcore had never seen it."""
    if call := call_of(module):
        call.set(mode)  # In place, since `module.compile()` may hold it.
    if mode is None:
        _strip(module)
        return
    # A root of PyTorch's own, such as a Sequential, compiles as one graph only if its `forward` is left alone.
    is_stock = (type(module).forward.__module__ or "torch.fx").startswith("torch.")
    _stand_in(module, mode, mode.widens == "always" and not is_stock)
    is_new, call = not call, call_of(module)
    assert call
    call.scout = scout
    if is_new and (compiled := getattr(module, COMPILED_CALL)):
        vars(module)[COMPILED_CALL] = functools.partial(call.compiled, compiled)  # It holds the class's call.


@contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Inside, `model` is as if mpcore had never seen it, and may be given other modes. Its own come back."""
    modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    modes = {call: call.mode for call in map(call_of, modules) if call}
    attributes = list(map(_strip, modules))
    for call in modes:
        call.set(None)
    try:
        yield
    finally:
        for module, own in zip(modules, attributes, strict=True):
            _strip(module)
            vars(module).update(own | vars(module))
        for call, mode in modes.items():
            call.set(mode)


def _stand_in(module: nn.Module, mode: Mode | None, with_forward: bool) -> nn.Module:
    call = call_of(module) or Call(module, mode)
    vars(module).update({CALL: call.call, "__reduce_ex__": call.reduce})
    vars(module).setdefault(REPLICATE, call.replicate)
    if internals.NEEDS_OWN_DUNDER_CALL:
        vars(module).setdefault("__call__", call.dunder_call)
    if with_forward:
        vars(module).setdefault("forward", Forward(Call.forward, call))
        if not hasattr(module, "__prepare_scriptable__"):
            vars(module)["__prepare_scriptable__"] = call.scriptable
    return module


def _rebuilt(
    make: Callable[..., nn.Module], arguments: Any, mode: Mode | None, with_forward: bool, *_: Any
) -> nn.Module:
    return _stand_in(make(*arguments), mode, with_forward)


def _strip(module: nn.Module) -> dict[str, Any]:
    """Take our attributes off, and return them."""
    own = vars(module)
    return {
        name: own.pop(name)
        for name in (CALL, "__call__", "__reduce_ex__", REPLICATE, "__prepare_scriptable__", "forward")
        if _is_forward(own.get(name)) or isinstance(getattr(own.get(name), "__self__", None), Call)
    }


@never_compile
def _look_up(table: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    traced = is_dynamo_compiling()
    if not internals.in_subgraph() if traced else _is_compiled():
        with TracedLookups():
            output = function(*args, **kwargs)
    else:
        output = function(*args, **kwargs)
    if table == "layer" and not traced:
        mend_lookups(output, (args, kwargs))
    return output


@never_compile
def _is_compiled() -> bool:
    """Whether torch.compile traces this call, or will start at what it calls."""
    return is_dynamo_compiling() or bool(internals.compiler_at_work())


@never_compile_within
@internals.constant_when_compiled  # Dynamo 2.8 would answer yes under torch.compile too.
def _is_exporting() -> bool:
    """An exported model is the stock one: in fp32, unless the user exports it under autocast."""
    return torch.compiler.is_exporting() or bool(internals.is_tracing())


@never_compile_within
@internals.constant_when_compiled
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)  # Dynamo 2.8 cannot trace it.


@internals.constant_when_compiled
def _open_blocks() -> int:
    """How many `torch.autocast` blocks this thread is in. Only this tells one that turns it off from none."""
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return depth - 1


@never_compile_within
def device_of(module: nn.Module, args: Any, kwargs: Any) -> str:
    for parameter in module.parameters():
        shard: Any = parameter  # FSDP2 may keep it on the CPU, and compute elsewhere.
        return str(shard.device_mesh.device_type) if is_sharded(shard) else parameter.device.type
    for value in (*args, *kwargs.values()):  # DataParallel's replicas list no parameters.
        if isinstance(value, Tensor):
            return value.device.type
    return "cuda" if internals.is_replica(module) else "cpu"


@never_compile_within
def _widened(output: Any) -> Any:
    return map_tensors(widen, output, is_cache)


@never_compile_within
def _cast_inputs(module: nn.Module, mode: Mode, fp32: bool, args: Any, kwargs: Any) -> Any:
    cast = widen if fp32 else _input_cast(module, mode)
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
        return (cast(args[0]),), kwargs
    return map_tensors(cast, (args, kwargs))


def _input_cast(module: nn.Module, mode: Mode) -> Callable[[Tensor], Tensor]:
    weight = internals.parameters(module).get("weight")
    if weight is None or not weight.is_floating_point():
        weight = next((parameter for parameter in module.parameters() if parameter.is_floating_point()), None)
    if weight is None or (mode.inputs == "autocast" and not mode.rounded):
        return lambda x: x
    autocasts = mode.inputs == "autocast" and torch.is_autocast_enabled(weight.device.type)
    dtype = mode.dtype if autocasts else weight.dtype
    return lambda x: x.to(dtype) if x.dtype is not dtype and x.dtype in PRECISIONS else x


@never_compile_within
def _lacks_kernel(module: nn.Module, mode: Mode, device: str, args: Any) -> bool:
    """An LSTM picks oneDNN by its fp32 input, and autocast then asks for a dtype that the CPU may not have."""
    if not isinstance(module, nn.LSTM) or mode.rounded or device != "cpu" or module.proj_size:
        return False
    given = args[0] if args else None
    return isinstance(given, Tensor) and given.dtype is torch.float32 and not _runs_lstm(mode.dtype)


@internals.constant_when_compiled
def _runs_lstm(dtype: torch.dtype) -> bool:
    x, weight = torch.zeros(1, 1, 1, device="cpu"), torch.zeros(4, 1, device="cpu")
    try:
        with torch.autocast("cpu", dtype):
            torch.lstm(x, (x, x), (weight, weight), False, 1, 0.0, True, False, False)
    except RuntimeError:
        return False
    return True


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def is_cache(key: Any) -> bool:
    return isinstance(key, str) and ("cache" in key or key.startswith("past") or key in ("presents", "mems"))

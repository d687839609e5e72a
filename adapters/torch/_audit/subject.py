"""The model under audit with its inputs, and passes over them that leave no trace."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mpcore._errors import ConfigError, show
from mpcore._policy import Policy
from mpcore.torch._audit.copies import copy_inputs, copy_model
from mpcore.torch._audit.watching import generators, tensors_in
from mpcore.torch._base import internals
from mpcore.torch._base.tensors import HALF, widened
from mpcore.torch._model.casting import Casting
from mpcore.torch._weights.weight import weights_of
from mpcore.torch._wrap import cast

FP32 = Policy("fp32")


class Subject:
    """A model in fp32 and in evaluation mode, with its inputs. Each trial gets copies of its own."""

    def __init__(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        masters = weights_of(model)
        self.came_rounded = any(p.dtype in HALF and p not in masters for p in model.parameters())
        self.model = copy_model(model, lambda p: masters[p].value() if p in masters else widened(p).clone())
        Casting(self.model, FP32).check(self.model.parameters())
        self.model.eval()
        self._args, self._keywords = inputs, dict[str, Any]()
        self._foreign = [*model.parameters(), *model.buffers()]
        devices = [tensor.device for tensor in (*self._foreign, *tensors_in(inputs))]
        self.devices = list(dict.fromkeys(device for device in devices if device.type not in ("cpu", "meta")))
        self.device = self.devices[0] if self.devices else torch.device("cpu")
        self._rounded = functools.cache(Tensor.to)  # All trials share one rounding of each weight.
        self._rewind = generators(self.devices)

    def build(self, policy: Policy, *, comparable: bool = True) -> nn.Module:
        """What `cast` would make of the model. If `comparable`, fp32 takes no short cut that changes its values."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # What `cast` warns of is for the report to say.
            casting = Casting.for_inference(self.model, policy)
            model = cast(copy_model(self.model, lambda p: self._rounded(p, casting.dtype(p))), policy)
        for module in model.modules() if comparable and policy.dtype == "fp32" else ():
            if isinstance(module, nn.TransformerEncoder):  # It would return zeros for padding, unlike in 16 bits.
                module.use_nested_tensor = False
        return model

    def prepare(self, model: nn.Module) -> Callable[[], Any]:
        """One pass, ready to run. It gets fresh inputs, which it may edit, and the same random numbers as any other."""
        args, keywords = copy_inputs(self._args, self._keywords)
        self._rewind()
        return lambda: model(*args, **keywords)

    def first_output(self) -> Any:
        """The output in fp32. This pass also finds whether a lone mapping is an argument or holds the keywords."""
        run = self.prepare(self.build(FP32))
        try:
            with _Fence(self._foreign):
                return run()
        except ConfigError:
            raise
        except Exception as error:
            if len(self._args) == 1 and _are_keywords(self._args[0], self.model):
                self._keywords, self._args = dict(self._args[0]), ()
                return self.first_output()
            raise ConfigError(
                f"The model fails on these inputs in fp32 and in evaluation mode: {show(error, 300)}. "
                "Pass its positional arguments, or one dict of its keyword arguments."
            ) from error

    def synchronize(self) -> None:
        for device in self.devices:
            torch.accelerator.synchronize(device)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Run eagerly and outside any autocast of the caller's, and put the random generators back afterwards."""
        with ExitStack() as stack:
            stack.callback(self._rewind)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for kind in filter(torch.amp.is_autocast_available, {"cpu", self.device.type}):
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield


def _are_keywords(value: object, model: nn.Module) -> bool:
    if not isinstance(value, Mapping):
        return False
    try:
        inspect.signature(model.forward).bind(**value)
    except TypeError:
        return False
    return True


class _Fence(internals.DispatchMode):
    """Stops a copy before it touches the model itself, to which a function that it holds may lead back."""

    def __init__(self, foreign: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._foreign = set(foreign)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._foreign.isdisjoint(tensors_in((args, kwargs))):
            raise ConfigError(
                "The audit runs a copy of the model, but a lambda, a closure or a hook in the copy still uses the "
                "original's tensors. Make it a method or a submodule, which is copied along."
            )
        return func(*args, **(kwargs or {}))

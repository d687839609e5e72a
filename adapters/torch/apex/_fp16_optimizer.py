"""apex's optimizer wrapper for models that the script made 16 bits wide itself."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore._errors import CheckpointError, listing, show
from mpcore.torch.apex._errors import AmpTypeError
from mpcore.torch.apex._masters import ShownMaster
from mpcore.torch.apex._scaler import LossScaler, checked_entry
from mpcore.torch.apex._stash import Stash, begin, finish
from mpcore.torch.apex._stepper import without_model


class FP16_Optimizer(Optimizer):
    """fp32 masters and a loss scale for a model that is already in 16 bits, with apex's arguments.

    Its groups and state are those of `init_optimizer`, which holds the masters from now on. An overflow skips the step
    under a static scale too, and `verbose` has no effect.
    """

    def __init__(
        self, init_optimizer: Optimizer, static_loss_scale: float = 1.0, dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None, verbose: bool = True,
    ) -> None:  # fmt: skip
        if not isinstance(init_optimizer, Optimizer):
            raise AmpTypeError(f"init_optimizer: expected a torch optimizer, found {show(type(init_optimizer))}.")
        self.optimizer, self.dynamic_loss_scale, self.overflow = init_optimizer, dynamic_loss_scale, False
        self.loss_scaler = LossScaler("dynamic" if dynamic_loss_scale else static_loss_scale, **dynamic_loss_args or {})
        self._stash = Stash(init_optimizer, without_model(init_optimizer), master_weights=True)
        self._stash.start()
        self._stash.attach()
        self.loss_scaler.follow(self._stash.stepper.inner.parameters)
        self._unscaled = False  # Whether the model's gradients have reached the masters.

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self.loss_scaler._loss_scale = scale

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        self._stash.refresh()
        return [[p for p in group["params"] if isinstance(p, ShownMaster)] for group in self.param_groups]

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """In place of `loss.backward()`."""
        scale = begin([self._stash], self.loss_scaler, 0)
        (loss.float() * scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Unscale the model's gradients into the masters', and adjust the scale."""
        stash = self._stash
        if not stash.unchecked:
            if self._unscaled:
                return
            # The script scaled the loss and called `backward` itself.
            gradients = {parameter: parameter.grad for parameter in stash.stepper.inner.parameters}
            self.zero_grad(True)
            begin([stash], self.loss_scaler, 0)
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
        finish([stash], self.loss_scaler, 0)
        self.overflow, self._unscaled = stash.skip is not None, True

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """Returns the norm before clipping, or -1 after an overflow."""
        if self.overflow:
            return -1
        return float(nn.utils.clip_grad_norm_(self._stash.master_params(), max_norm, norm_type))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, self._unscaled = self.optimizer.step(closure), False
        return loss

    def zero_grad(self, set_grads_to_None: bool = False, *, set_to_none: bool = False) -> None:  # type: ignore[override]
        self.optimizer.zero_grad(set_grads_to_None or set_to_none)
        self._unscaled = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """With apex's keys. The scaler is plain numbers, so that torch's safe loader opens the file."""
        return {
            "loss_scaler": self.loss_scaler.state_dict(),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": True,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [[master.detach() for master in group] for group in self.fp32_from_fp16_groups],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what this class saved, what apex's did, and a plain optimizer's state dict."""
        if "param_groups" in state_dict:
            return self.optimizer.load_state_dict(state_dict)
        if lacking := {"loss_scaler", "optimizer_state_dict", "fp32_from_fp16"} - state_dict.keys():
            raise CheckpointError(f"Expected an FP16_Optimizer's state dict, found one without {listing(lacking)}.")
        scaler = state_dict["loss_scaler"]
        if not isinstance(scaler, Mapping):  # apex pickled the object.
            scaler = {"loss_scale": getattr(scaler, "_loss_scale", None), "unskipped": getattr(scaler, "_unskipped", 0)}
        scaler = checked_entry("loss_scaler", scaler)
        masters = [master for group in self.fp32_from_fp16_groups for master in group]
        saved = [master.detach().clone() for group in state_dict["fp32_from_fp16"] for master in group]
        expected, found = ([tuple(x.shape) for x in each] for each in (masters, saved))
        if expected != found:
            raise CheckpointError(f"fp32_from_fp16: expected the shapes {show(expected)}, found {show(found)}.")
        with self._stash.access.held():
            self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
            for master, value in zip(masters, saved, strict=True):
                master.detach().copy_(value)
            self.loss_scaler.load_state_dict(scaler)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"

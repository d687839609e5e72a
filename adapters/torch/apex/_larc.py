"""Layer-wise adaptive rate control, around any optimizer."""

from typing import Any

import torch
from torch.optim import Optimizer


class LARC:
    """Scales each gradient by `trust_coefficient * |w| / |g|`. With `clip`, only where that lowers the rate.

    It then steps `optimizer`. `eps` is added to the denominator.
    """

    def __init__(
        self, optimizer: Optimizer, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        self.optim, self.trust_coefficient, self.clip, self.eps = optimizer, trust_coefficient, clip, eps

    def __getattr__(self, name: str) -> Any:
        if name == "optim" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optim, name)

    def step(self) -> None:
        groups = self.optim.param_groups
        decays = [group.get("weight_decay", 0) for group in groups]
        with torch.no_grad():
            for group, decay in zip(groups, decays, strict=True):
                for weight in group["params"]:
                    if weight.grad is not None:
                        size, length = weight.float().norm(), weight.grad.float().norm()
                        rate = self.trust_coefficient * size / (length + size * decay + self.eps)
                        rate = (rate / group["lr"]).clamp(max=1) if self.clip else rate
                        scaled = (weight.grad + decay * weight) * rate
                        weight.grad.copy_(torch.where((size != 0) & (length != 0), scaled, weight.grad))
        decaying = [(group, decay) for group, decay in zip(groups, decays, strict=True) if decay]
        for group, _ in decaying:  # The decay is in the gradients now.
            group["weight_decay"] = 0
        try:
            self.optim.step()
        finally:
            for group, decay in decaying:
                group["weight_decay"] = decay


LARC.LARC = LARC  # type: ignore[attr-defined]  # In apex, `parallel.LARC` is the class's module.

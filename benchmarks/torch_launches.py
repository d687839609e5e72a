"""What a GPU's step costs its host, counted on a CPU: launches, waits and Python's time, beside PyTorch's.

python benchmarks/torch_launches.py

The model has GPT-2's 148 tensors, of one element each. mpcore takes its GPU path with the launches stubbed out. Each of
PyTorch's operations counts as one launch, though a list of tensors may take several.
"""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"  # Before Triton is imported.

import torch
from measure import SHAPES, interleaved, processor
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch_step import give_gradients, parameters

import mpcore
import mpcore.torch as mp
from mpcore.torch._base.device import Launch

TENSORS = [(1,)] * len(next(iter(SHAPES.values())))


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = Counter[str]()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "aten" and not function.is_view:
            self.counts["waits" if "scalar_dense" in str(function) else "launches"] += 1
        return function(*args, **kwargs or {})


def ours(master: str) -> Callable[[], object]:
    model, policy = parameters(TENSORS, "cpu"), mpcore.Policy("bf16", master=master)
    opt = mp.wrap(model, torch.optim.AdamW(model.parameters()), precision=policy, clip_norm=1.0, fused=True)
    give_gradients(model)
    opt.step()
    return lambda: opt.step()


def peer() -> Callable[[], object]:
    give_gradients(model := parameters(TENSORS, "cpu"))
    optimizer = torch.optim.AdamW(trained := list(model), fused=True)
    return lambda: (nn.utils.clip_grad_norm_(trained, 1.0, foreach=True), optimizer.step())


def main() -> None:
    steps = {"the default": ours("param"), '"split"': ours("split"), "clip_grad_norm_ and fused AdamW": peer()}
    with mock.patch.object(Launch, "__call__", lambda *_: None):  # noqa: PT008
        times = interleaved(steps, seconds=2, calls=10)
    print(f"{processor()}; torch {torch.__version__}. PyTorch's time includes its loops over the tensors on this CPU.")
    for name, step in steps.items():
        with mock.patch.object(Launch, "__call__") as launch, Counting() as seen:
            step()
        launches = launch.call_count + seen.counts["launches"]
        print(f"{name}: {launches} launches, {seen.counts['waits']} waits, {1e3 * times[name]:.2f} ms")


if __name__ == "__main__":
    main()

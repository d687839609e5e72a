"""How many times as long each call takes for 10,000 tensors as for 1,000: in one group, and in a group each.

python benchmarks/torch_scaling.py
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from measure import interleaved, processor
from torch import nn
from torch_step import give_gradients, parameters

import mpcore.torch as mp


def adamw(model: nn.Module, *, grouped: bool) -> torch.optim.Optimizer:
    first, *others = model.parameters()
    optimizer = torch.optim.AdamW([first] if grouped else [first, *others])
    # PyTorch's `add_param_group` looks at all the earlier groups, which would take minutes.
    optimizer.param_groups += [optimizer.param_groups[0] | {"params": [each]} for each in others if grouped]
    return optimizer


def calls(count: int, path: Path, *, grouped: bool) -> dict[str, Callable[[], object]]:
    model, spare = (parameters([(4,)] * count, "cpu") for _ in range(2))
    opt, plain = mp.wrap(model, adamw(model, grouped=grouped), precision="bf16"), adamw(spare, grouped=grouped)
    give_gradients(model)
    return {
        "wrap": lambda: mp.wrap(spare, plain, precision="bf16"),
        "step": opt.step,
        "save": lambda: mp.save(path, model, opt),
        "load": lambda: mp.load(path, model, opt),
    }


def main() -> None:
    print(f"{processor()}; torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for grouped in (False, True):
            few, many = (calls(count, Path(folder, str(count)), grouped=grouped) for count in (1000, 10_000))
            for name in few:
                times = interleaved({"few": few[name], "many": many[name]}, seconds=0)
                label = f"{name}, {'a group each' if grouped else 'one group'}"
                print(f"{label}: {times['many']:.3f} s, {times['many'] / times['few']:.1f} times as long", flush=True)


if __name__ == "__main__":
    main()

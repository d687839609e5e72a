"""Find why fine-tuning Flan-T5 in fp16 never takes a step, mend it, and plot its values against fp16's range.

python examples/diagnose_t5.py --plot diagnose.png
"""

import argparse
from collections.abc import Callable
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import mpcore.torch as mp
from mpcore import Policy

PAIRS = {
    "Translate to German: Good morning.": "Guten Morgen.",
    "Translate to German: The house is small.": "Das Haus ist klein.",
}
EDGES = np.arange(-44, 25)  # Powers of two.
SMALLEST, NORMAL, LARGEST = 2.0**-24, 2.0**-14, 65504.0


def magnitudes(model: nn.Module, loss: Callable[[], Tensor]) -> tuple[dict[str, float], Tensor, Tensor]:
    """Each dense layer's largest output, and histograms of the gradients of their outputs and of their weights."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    outputs: dict[str, Tensor] = {}

    def keep(name: str, layer: nn.Module, inputs: object, output: Tensor) -> None:
        outputs[name] = output

    def histogram(tensors: list[Tensor]) -> Tensor:
        exponents = (x.grad[x.grad != 0].abs().log2().cpu() for x in tensors if x.grad is not None)
        counts = torch.stack([x.histc(len(EDGES) - 1, EDGES[0], EDGES[-1]) for x in exponents]).sum(0)
        return 100 * counts / counts.sum()

    handles = [layer.register_forward_hook(partial(keep, name)) for name, layer in layers.items()]
    value = loss()
    for handle in handles:
        handle.remove()
    for output in outputs.values():
        output.retain_grad()
    value.backward()
    peaks = {name: output.abs().max().item() for name, output in outputs.items()}
    return peaks, histogram(list(outputs.values())), histogram([layer.weight for layer in layers.values()])


def plot(path: str, peaks: dict[str, float], of_outputs: Tensor, of_weights: Tensor, scale: float) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    left.semilogy(list(peaks.values()), ".", color="tab:blue")
    left.axhline(LARGEST, color="tab:red", linewidth=1)
    left.text(len(peaks), LARGEST / 1.3, "fp16's limit", color="tab:red", ha="right", va="top")
    for place, (name, peak) in enumerate(peaks.items()):
        if peak > LARGEST:
            left.annotate(name, (place, peak), (4, 0), textcoords="offset points", fontsize=7, va="center")
    left.set(title="Largest output of each dense layer, in fp32", xlabel="Layer, in the order of the forward pass")

    right.axvspan(SMALLEST, NORMAL, color="0.93", label="fp16, with fewer digits")
    right.axvspan(NORMAL, LARGEST, color="0.83", label="fp16")
    right.stairs(of_outputs, 2.0**EDGES, color="tab:blue", linestyle=":", label="Of outputs, unscaled")
    right.stairs(of_outputs, 2.0**EDGES * scale, color="tab:blue", label=f"Of outputs, times {scale:g}")
    right.stairs(of_weights, 2.0**EDGES * scale, color="tab:orange", label=f"Of weights, times {scale:g}")
    right.set_xscale("log", base=2)
    right.set(title="Gradients' magnitudes, in fp32", ylabel="% of nonzero elements", xlim=(2.0**-44, 2.0**20))
    right.legend(fontsize=7, loc="upper left", frameon=False)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--plot", default="diagnose.png")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_pretrained(options.model, dtype=torch.float32).to(device).train()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batch = tokenizer(list(PAIRS), text_target=list(PAIRS.values()), padding=True, return_tensors="pt").to(device)
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100

    def loss() -> Tensor:
        value: Tensor = model(**batch).loss
        return value

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    opt = mp.wrap(model, optimizer, precision="fp16")
    diagnosis = opt.diagnose(loss)
    print(diagnosis, end="\n\n")

    opt = mp.wrap(model, optimizer, precision=Policy("fp16", keep_fp32=diagnosis.keep_fp32))
    print(opt.diagnose(loss), end="\n\n")
    with opt.as_fp32():
        found = magnitudes(model, loss)
    while opt.stats.steps < 3:
        opt.scale(value := loss()).backward()
        opt.step()
        opt.zero_grad()
        print(f"loss {value.item():.3f}, {'skipped' if opt.stats.skipped else 'applied'}, scale {opt.stats.scale:g}")
    plot(options.plot, *found, opt.stats.scale)


if __name__ == "__main__":
    main()

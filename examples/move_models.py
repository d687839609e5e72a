"""A half-trained transformer and an LSTM go from PyTorch to Flax and back, with their optimizer's state.

Run `python examples/move_models.py`. Each run is compared with one that stays in PyTorch. The LSTM needs no mapping,
and the transformer needs only RENAME, although Flax scans its layers and splits its attention into heads.
"""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import torch
from flax import linen
from torch import nn

import mpcore.jax
import mpcore.torch
from mpcore import rules

RENAME = {
    "encoder.layers.{i}": "blocks",
    "encoder.layers.{i}.self_attn": "blocks.attention",
}

SYMBOLS, WIDTH, HEADS, DEPTH, LENGTH = 8, 16, 2, 2, 8
RULE = rules.adam(lr=3e-3, eps=1e-6)


class TorchTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, DEPTH), nn.Linear(WIDTH, SYMBOLS)

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.head(self.encoder(self.embed(tokens) + self.position.weight))


class Block(linen.Module):
    @linen.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        x = linen.LayerNorm(1e-5, name="norm1")(x + linen.MultiHeadAttention(HEADS, name="attention")(x))
        y = linen.Dense(WIDTH, name="linear2")(linen.relu(linen.Dense(2 * WIDTH, name="linear1")(x)))
        return linen.LayerNorm(1e-5, name="norm2")(x + y), None


class FlaxTransformer(linen.Module):
    @linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = linen.Embed(SYMBOLS, WIDTH, name="embed")(tokens) + linen.Embed(LENGTH, WIDTH, name="position").embedding
        blocks = linen.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=DEPTH)
        return linen.Dense(SYMBOLS, name="head")(blocks(name="blocks")(x, None)[0])


class TorchLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.rnn = nn.Embedding(SYMBOLS, WIDTH), nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.head(self.rnn(self.embed(tokens))[0])


class FlaxLstm(linen.Module):
    def setup(self) -> None:
        self.embed, self.rnn = linen.Embed(SYMBOLS, WIDTH), linen.RNN(linen.OptimizedLSTMCell(WIDTH))
        self.head = linen.Dense(SYMBOLS)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.head(self.rnn(self.embed(tokens)))


def batch(step: int) -> tuple[Any, Any]:
    """The task is to repeat the symbol before."""
    tokens = np.random.default_rng(step).integers(SYMBOLS, size=(32, LENGTH))
    return tokens, np.pad(tokens, ((0, 0), (1, 0)))[:, :-1]


def start(kind: type[nn.Module], seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(seed)
    model = kind()
    return model, mpcore.torch.from_rule(RULE, model.parameters())


def train_in_torch(model: nn.Module, opt: torch.optim.Optimizer, steps: Iterable[int]) -> list[float]:
    losses = []
    for tokens, labels in map(batch, steps):
        opt.zero_grad()
        loss = nn.functional.cross_entropy(model(torch.tensor(tokens)).transpose(1, 2), torch.tensor(labels))
        loss.backward()
        opt.step()
        losses.append(loss.item())
    return losses


def relay(name: str, kind: type[nn.Module], net: linen.Module, steps: int, path: Path, rename: dict[str, str]) -> None:
    first, second, third = (range(k * steps, (k + 1) * steps) for k in range(3))
    probe, tx = batch(3 * steps)[0], optax.adam(RULE.options["lr"], eps=RULE.options["eps"])

    @jax.jit
    def step(params: Any, state: Any, tokens: Any, labels: Any) -> Any:
        def loss_fn(params: Any) -> Any:
            logits = net.apply(params, tokens)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

        (loss, logits), grads = jax.value_and_grad(loss_fn, has_aux=True)(params)
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state, loss, logits

    def gap(model: nn.Module, params: Any, state: Any) -> Any:
        return np.abs(model(torch.tensor(probe)).detach().numpy() - step(params, state, probe, probe)[3]).max()

    model, opt = start(kind, seed=0)
    losses = train_in_torch(model, opt, first)
    mpcore.torch.save(path, model, opt)

    params = jax.eval_shape(net.init, jax.random.key(0), probe)
    params, state, _ = mpcore.jax.load(path, params, jax.eval_shape(tx.init, params), rule=RULE, rename=rename)
    gaps = [gap(model, params, state)]
    unbroken = losses + train_in_torch(model, opt, [*second, *third])
    for tokens, labels in map(batch, second):
        params, state, loss, _ = step(params, state, tokens, labels)
        losses.append(float(loss))
    mpcore.jax.save(path, params, state, rule=RULE)

    model, opt = start(kind, seed=1)
    mpcore.torch.load(path, model, opt, rename={flax: ours for ours, flax in rename.items()})
    gaps.append(gap(model, params, state))
    losses += train_in_torch(model, opt, third)

    print(f"{name}\n{'step':>6}  {'in':8}{'loss':>8}{'unbroken':>10}")
    for place, each in zip(("PyTorch", "Flax", "PyTorch"), (first, second, third), strict=True):
        for k in (each[0], each[-1]):
            print(f"{k:6}  {place:8}{losses[k]:8.4f}{unbroken[k]:10.4f}")
    print(f"Largest change of an output in a move: {max(gaps):.1e}")
    print(f"Largest gap between the two curves: {np.abs(np.subtract(losses, unbroken)).max():.1e}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="in each of the three legs")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.safetensors"
        relay("Transformer", TorchTransformer, FlaxTransformer(), steps, path, RENAME)
        relay("LSTM", TorchLstm, FlaxLstm(), steps, path, {})  # It warns that PyTorch has two biases, and Flax one.


if __name__ == "__main__":
    main()

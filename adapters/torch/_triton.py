"""Launching the Triton kernels. Nothing here waits for the device, but for the checks on first use."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array, widen
from mpcore._loss_scale import LossScale
from mpcore._scaler import Clip, Verdict, advance, judge, start
from mpcore.kernels import cache as kernel_cache
from mpcore.kernels import control, reference, triton_writer
from mpcore.kernels.plan import Variant, cut, passes
from mpcore.kernels.triton_writer import BLOCK, CHUNK, OPTIONS, TAIL
from mpcore.rules._rule import Rule


def runs_on(device: torch.device) -> bool:
    """CUDA devices, and the CPU under Triton's interpreter."""
    return device.type == "cuda" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")


def upload(array: Array, device: torch.device) -> Tensor:
    """A copy on `device`. From pageable memory the copy would wait for all queued work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.clone()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Tensor) -> None:
    device = arguments[0].device
    # The interpreter computes with NumPy, which would warn of the very overflows that kernels look for.
    with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
        kernel[grid](*arguments, **OPTIONS)


def _module(source: str) -> Any:
    from mpcore.kernels import triton_support

    return kernel_cache.load(source, triton_support)


@cache
def _kernels(variant: Variant) -> Any:
    return _module(triton_writer.source(variant))


class TritonBatch:
    """Tensors of one variant on one device. The launches depend on its passes, not on its tensors."""

    def __init__(self, variant: Variant, sizes: Sequence[int], groups: Sequence[int], device: torch.device) -> None:
        self.addresses = np.zeros((len(variant.dtypes), len(sizes)), np.int64)
        self._kernels, self._passes, self._device = _kernels(variant), passes(variant.trace.graph), device
        chunks = cut(sizes, CHUNK)
        self._chunks = upload(np.stack([chunks.owner, chunks.start, chunks.length]), device)
        self._first, self._groups = upload(chunks.first, device), upload(np.array(groups, np.int64), device)
        self._by_chunk, self._by_tensor = (len(chunks.owner),), (len(sizes),)
        self._addresses, self._sent = upload(self.addresses, device), self.addresses.copy()

        def rows(count: int, length: int, dtype: torch.dtype) -> Tensor:
            return torch.empty((max(count, 1), length), dtype=dtype, device=device)

        self._scalars = rows(max(len(sweep.scalars) for sweep in self._passes), len(sizes), torch.float32)
        self._partials = rows(max(len(sweep.sums) for sweep in self._passes), len(chunks.owner), torch.float64)
        self._totals = rows(sum(len(sweep.sums) for sweep in self._passes), len(sizes), torch.float64)

    def measure(self) -> Tensor:
        """The sum of the squares of each gradient."""
        if not np.array_equal(self.addresses, self._sent):
            self._addresses, self._sent = upload(self.addresses, self._device), self.addresses.copy()
        sums = torch.empty_like(self._totals[:1])
        self._sweep(self._kernels.measure, self._partials, sums)  # It reads no control row.
        return sums[0]

    def update(self, numbers: Sequence[Sequence[Any]], counts: Tensor, row: Tensor) -> None:
        """Apply the rule, with each group's `numbers`, unless the control `row` says to skip."""
        table = upload(np.array([[_on_host(x) for x in group] + [0.0] for group in numbers]), self._device)
        for position, group in enumerate(numbers):
            for column, value in enumerate(group):
                if isinstance(value, Tensor) and not value.is_cpu:
                    table[position, column] = value.detach().reshape(())
        done = 0
        for position, sweep in enumerate(self._passes):
            prelude = getattr(self._kernels, f"prelude{position}")
            launch(prelude, self._by_tensor, table, self._groups, counts, self._totals, row, self._scalars)
            self._sweep(getattr(self._kernels, f"sweep{position}"), row, self._totals[done : done + len(sweep.sums)])
            done += len(sweep.sums)

    def _sweep(self, kernel: Any, row: Tensor, totals: Tensor) -> None:
        launch(kernel, self._by_chunk, self._chunks, self._addresses, self._scalars, row, self._partials)
        if len(totals):
            grid = (*self._by_tensor, len(totals))
            launch(self._kernels.support.add_partials, grid, self._partials, self._first, totals)


def _on_host(value: Any) -> float:
    return 0.0 if isinstance(value, Tensor) and not value.is_cpu else float(value)


class Decision:
    """The scaler's transition as a kernel, which rewrites a control row."""

    def __init__(self, settings: LossScale, clip: Clip | None, device: torch.device) -> None:
        graph = control.decision(settings, clip)
        self._kernel = _module(triton_writer.decision_source(graph)).decide
        self._constants = upload(np.array(graph.constants), device)

    def __call__(self, row: Tensor, sum_squares: Tensor) -> None:
        launch(self._kernel, (1,), row, sum_squares, self._constants)


@cache
def checked_decision(settings: LossScale, clip: Clip | None, device: torch.device) -> Decision:
    """The decision kernel, once it has agreed with the host on a clean step and on an overflow."""
    decision, state = Decision(settings, clip, device), start(settings)
    row = upload(np.array(control.pack(state, Verdict(True, 1.0, 0.0))), device)
    for total in (1e12, np.inf):
        decision(row, upload(np.array([total]), device))
        verdict = judge(total, state.scale, clip)
        state = advance(settings, state, verdict.finite)
        reference.compare("the scaler", np.array(row.tolist()), np.array(control.pack(state, verdict)))
    return decision


_checked: set[tuple[Variant, torch.device]] = set()


def check(variant: Variant, rule: Rule, device: torch.device) -> None:
    """Raise unless the kernels agree with the reference on a small input. Once for each variant and device."""
    if (variant, device) in _checked:
        return
    # Whole blocks with a tail; and, one element into its memory, a tensor that is not aligned.
    rows = reference.sample(variant, [2 * BLOCK + 3, 2 * TAIL])
    tensors = [[upload(array.view(f"i{array.itemsize}"), device) for array in row] for row in rows]
    rows[1], tensors[1] = [array[1:] for array in rows[1]], [tensor[1:] for tensor in tensors[1]]
    batch = TritonBatch(variant, [len(row[0]) for row in rows], [0, 0], device)
    batch.addresses[:] = np.array([[tensor.data_ptr() for tensor in row] for row in tensors]).T
    expected_sums = np.array([reference.measure(variant, row) for row in rows])
    reference.compare("the norm", np.array(batch.measure().tolist()), expected_sums)

    # A warm-up may have the rate at 0, where a kernel that did nothing would pass.
    numbers = [float(x) or 0.01 for x in map(rule.options.get, variant.trace.options)]  # type: ignore[arg-type]
    numbers += variant.trace.graph.constants
    row = upload(np.array(control.pack(start(LossScale()), Verdict(True, 0.5, 0.0))), device)
    batch.update([numbers], upload(np.full(2, 2, np.float32), device), row)
    for before, after in zip(rows, tensors, strict=True):
        expected = reference.update(variant, before, [3, *numbers], 0.5)
        for dtype, want, tensor in zip(variant.dtypes, expected, after, strict=True):
            found = tensor.cpu().numpy().view(want.dtype)
            reference.compare("the update", widen(found, dtype), widen(want, dtype), 1e-5 if dtype == "fp32" else 1e-2)
    _checked.add((variant, device))

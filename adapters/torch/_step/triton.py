"""The step as Triton kernels. Nothing here waits for the device, but for the checks on first use."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._loss_scale import LossScale
from mpcore._scaler import Verdict, judge, record, start
from mpcore.kernels import cache as kernel_cache
from mpcore.kernels import control, reference, triton_writer
from mpcore.kernels.plan import Variant, cut, passes
from mpcore.kernels.triton_writer import BLOCK, CHUNK, TAIL
from mpcore.rules._rule import Rule
from mpcore.torch._base.device import Launch, Table, is_capturing, not_ready_for_capture, upload
from mpcore.torch._step.updater import Criteria


def _module(source: str) -> Any:
    from mpcore.kernels import triton_support

    return kernel_cache.load(source, triton_support)


@cache
def _kernels(variant: Variant) -> Any:
    return _module(triton_writer.source(variant))


class TritonBatch:
    """Tensors of one variant on one device. The launches depend on its passes, not on its tensors.

    `addresses`, `keys` and `phases` are to be filled as those of the core's `Batch` are.
    """

    def __init__(self, variant: Variant, sizes: Sequence[int], groups: Sequence[int], device: torch.device) -> None:
        self._columns = np.zeros((variant.phases + 1, len(sizes)), np.int64)
        self.addresses, (self.keys, self.phases) = self._columns[: variant.keys], self._columns[variant.keys :]
        kernels, sweeps, chunks = _kernels(variant), passes(variant.trace.graph), cut(sizes, CHUNK)
        self._chunks = upload(np.stack([chunks.owner, chunks.start, chunks.length]), device)
        self._first, self._groups = upload(chunks.first, device), upload(np.array(groups, np.int64), device)
        self._in_order = torch.arange(len(sizes), device=device)
        self._addresses, self._numbers = Table(device), Table(device)

        def rows(count: int, length: int, dtype: torch.dtype) -> Tensor:
            return torch.empty((max(count, 1), length), dtype=dtype, device=device)

        self._scalars = rows(max(len(sweep.scalars) for sweep in sweeps), len(sizes), torch.float32)
        self._partials = rows(max(len(sweep.sums) for sweep in sweeps), len(chunks.owner), torch.float64)
        counts = [len(sweep.sums) for sweep in sweeps]
        self._totals = rows(sum(counts), len(sizes), torch.float64)
        self._measure = Launch(kernels.measure, len(chunks.owner))
        self._add_measured = Launch(kernels.support.add_partials, len(sizes))
        self._passes = [
            (
                Launch(getattr(kernels, f"prelude{position}"), len(sizes)),
                Launch(getattr(kernels, f"sweep{position}"), len(chunks.owner)),
                Launch(kernels.support.add_partials, len(sizes), len(totals)),
                totals,
            )
            for position, totals in enumerate(self._totals[: sum(counts)].split(counts))
        ]

    def measure(self) -> Tensor:
        """The sum of the squares of each gradient."""
        self.measure_into(sums := torch.empty_like(self._totals[0]), self._in_order)
        return sums

    def measure_into(self, sums: Tensor, places: Tensor) -> None:
        addresses = self._addresses.holding(self._columns)
        self._measure(self._chunks, addresses, self._scalars, self._partials, self._partials)  # It reads no control.
        self._add_measured(self._partials, self._first, places, sums)

    def update(self, numbers: Sequence[Sequence[Any]], counts: Tensor, row: Tensor) -> None:
        """Apply the rule, with each group's `numbers`, unless the control `row` says to skip.

        `counts` has a row of the tensors' steps, and one for each carried option.
        """
        for _ in self.updating(numbers, counts, row):
            pass

    def updating(self, numbers: Sequence[Sequence[Any]], counts: Tensor, row: Tensor) -> Iterator[Tensor]:
        """`update`, pausing after each pass that reduces. The caller may add other shards' part to those sums."""
        table = self._numbers.holding(np.array([[_on_host(x) for x in group] + [0.0] for group in numbers]))
        for position, group in enumerate(numbers):
            for column, value in enumerate(group):
                if isinstance(value, Tensor) and not value.is_cpu:
                    table[position, column] = value.detach().reshape(())
        for prelude, sweep, add, totals in self._passes:
            prelude(table, self._groups, counts, self._totals, row, self._scalars, self._addresses.tensor)
            sweep(self._chunks, self._addresses.tensor, self._scalars, row, self._partials)
            if len(totals):
                add(self._partials, self._first, self._in_order, totals)
                yield totals


def _on_host(value: Any) -> float:
    return 0.0 if isinstance(value, Tensor) and not value.is_cpu else float(value)


class Decider:
    """The scaler's transition as a kernel. It takes `sums`, clears them, and rewrites the control `row`."""

    def __init__(self, settings: LossScale, row: Tensor, count: int) -> None:
        self._settings, self.row, self.applied = settings, row, row[control.FINITE]
        self.sums = torch.zeros(count, dtype=torch.float64, device=row.device)  # Of each gradient's squares.
        self.last_skip = torch.zeros_like(self.sums)  # The sums of that step.
        self._kernels: dict[Criteria, tuple[Launch, Tensor]] = {}  # A trainer may clip only some of its steps.

    def __call__(self, criteria: Criteria) -> None:
        if criteria not in self._kernels:
            if is_capturing():
                raise not_ready_for_capture()
            graph = control.decision(self._settings, *criteria)
            constants = upload(np.array([len(self.sums), *graph.constants], np.float64), self.row.device)
            self._kernels[criteria] = Launch(_module(triton_writer.decision_source(graph)).decide, 1), constants
        launch, constants = self._kernels[criteria]
        launch(self.row, self.sums, self.last_skip, constants)


@cache
def check_decider(settings: LossScale, criteria: Criteria, device: torch.device) -> None:
    """Raise unless the decision kernel agrees with the host on a clean step and on an overflow."""
    state, norm = start(settings), 0.0
    decider = Decider(settings, upload(np.array(control.pack(state, Verdict(True, 1.0, 0.0))), device), 2)
    for total in (1e12, np.inf):
        decider.sums += total / 2
        decider(criteria)
        verdict = judge(total, state.scale if criteria.scaled else 1.0, criteria.clip)
        state, norm = record(settings, state, norm, verdict)
        expected = control.pack(state, verdict._replace(grad_norm=norm))
        reference.compare("the scaler", np.array(decider.row.tolist()), np.array(expected))


_checked: set[tuple[Variant, torch.device]] = set()


def check(variant: Variant, rule: Rule, device: torch.device) -> None:
    """Raise unless the kernels agree with the reference on a small input. Once for each variant and device."""
    if (variant, device) in _checked:
        return
    # Whole blocks with a tail; and, one element into its memory, a tensor that is not aligned.
    rows = reference.sample(variant, [2 * BLOCK + 3, 2 * TAIL - 1])
    tensors = [
        [upload(np.pad(array.view(f"i{array.itemsize}"), (shift, 0)), device)[shift:] for array in row]
        for shift, row in enumerate(rows)
    ]
    trial = reference.Trial(variant, rule, rows)
    batch = TritonBatch(variant, trial.sizes, [0, 0], device)
    batch.addresses[:] = np.array([[tensor.data_ptr() for tensor in row] for row in tensors]).T
    trial.check_sums(np.array(batch.measure().tolist()))
    row = upload(np.array(control.pack(start(LossScale()), Verdict(True, trial.UNSCALE, 0.0))), device)
    counts = [trial.STEP - 1, *(trial.numbers[column - 1] for column in variant.trace.carried_columns)]
    batch.update([trial.numbers], upload(np.array(counts, np.float32).repeat(2), device), row)
    trial.check_update([[tensor.cpu().numpy() for tensor in row] for row in tensors])
    _checked.add((variant, device))

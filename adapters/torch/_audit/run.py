"""The audit, from its first pass to its report."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from mpcore import _checks
from mpcore._errors import ConfigError, listing, show
from mpcore._policy import Policy, as_policy
from mpcore.torch._audit import device, mend
from mpcore.torch._audit.drift import Reference, Verdict
from mpcore.torch._audit.layers import FP16_LIMIT, compare_layers, trace_layers
from mpcore.torch._audit.operations import Operations
from mpcore.torch._audit.reasons import reasons
from mpcore.torch._audit.report import Layer, Report
from mpcore.torch._audit.subject import FP32, Subject
from mpcore.torch._base.modules import checked_model, fp32_parts

# Several times the drift that rounding alone gives a deep, healthy model.
_TOLERANCES = {"fp16": 0.01, "bf16": 0.05, "fp32": 0.01}


def audit(model: nn.Module, *inputs: Any, precision: Any, tolerance: float | None = None) -> Report:
    """Find whether `cast(model, precision)` would be safe and faster, and if not, why. The model is left unchanged.

    Args:
        model: Any module. Copies of it run, eagerly and in evaluation mode.
        inputs: A real batch: the model's positional arguments, or one dict of its keyword arguments.
        precision: "fp16", "bf16", a torch dtype, or an `mpcore.Policy`.
        tolerance: The most relative error in an output that counts as safe: 0.01 for fp16 and 0.05 for bf16.
    """
    policy = as_policy(precision)
    if tolerance is None:
        tolerance = _TOLERANCES[policy.dtype]
    tolerance = _checks.real("tolerance", tolerance, "a positive number, such as 0.01 for 1%", lambda x: x > 0)
    if isinstance(checked_model(model), torch.jit.ScriptModule):
        raise ConfigError(
            "A TorchScript module runs no hooks, so it cannot be cast. Audit the module it was made from."
        )
    fp32_parts(model, policy)  # Warns, once, of a glob that matches nothing.

    with torch.inference_mode(False), torch.no_grad():
        subject = Subject(model, inputs)
        with subject.isolated():
            trials = _Trials(subject, tolerance)
            report = trials.examine(policy)
            if report.safe:
                return report

            def keeping(paths: list[str]) -> Policy:
                return replace(policy, keep_fp32=(*policy.keep_fp32, *paths))

            paths = mend.search(subject.model, report.layers, lambda each: trials.is_safe(keeping(each)))
            if not paths:
                return report
            mended = trials.examine(keeping(paths))
            return replace(report, keep_fp32=list(mended.keep_fp32), mended=mended)


class _Trials:
    """Passes under any policy, each held against the one in fp32."""

    def __init__(self, subject: Subject, tolerance: float) -> None:
        self._subject = subject
        self._outputs = Reference(subject.first_output(), tolerance)
        self._trace = trace_layers(subject, FP32)

    def is_safe(self, policy: Policy) -> bool:
        # An overflow may not reach these outputs, as where T5 clamps it. With other inputs it would.
        return self._verdict(policy).close and not any(layer.overflowed for layer in self._layers(policy))

    def examine(self, policy: Policy) -> Report:
        verdict, layers = self._verdict(policy), self._layers(policy)
        safe = verdict.close and not any(layer.overflowed for layer in layers)
        report = Report(
            precision=policy.dtype,
            device=device.name_of(self._subject.device),
            safe=safe,
            drift=verdict.drift,
            tolerance=self._outputs.tolerance,
            agreement=verdict.agreement,
            error=verdict.error,
            layers=layers,
            keep_fp32=list(policy.keep_fp32),
        )
        report = replace(report, notes=list(_notes(report, self._subject)))
        return report if verdict.error else _measured(report, self._subject, policy)

    def _verdict(self, policy: Policy) -> Verdict:
        run = self._subject.prepare(self._subject.build(policy))
        try:
            output = run()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Such as filling an fp16 tensor with -1e9. It ran in fp32, so this is a finding.
            return Verdict(False, torch.inf, None, show(error, 300))
        return self._outputs.judge(output)

    def _layers(self, policy: Policy) -> list[Layer]:
        return compare_layers(self._subject.model, self._trace, trace_layers(self._subject, policy))


def _measured(report: Report, subject: Subject, policy: Policy) -> Report:
    operations, fp32_operations = Operations(subject, policy), Operations(subject, FP32)
    models = [subject.build(policy), subject.build(FP32, comparable=False)]
    (seconds, python), (fp32_seconds, _) = device.timings(subject, models)
    kernels, fp32_kernels = (device.kernel_seconds(partial(subject.prepare, each), subject.device) for each in models)
    return replace(
        report,
        speedup=fp32_seconds / seconds,
        seconds=seconds,
        fp32_seconds=fp32_seconds,
        memory=operations.memory,
        fp32_memory=fp32_operations.memory,
        tensor_core_share=device.tensor_core_share(kernels),
        reasons=reasons(subject.device, policy.dtype, operations, python, kernels, fp32_kernels),
    )


def _notes(report: Report, subject: Subject) -> Iterator[str]:
    if subject.came_rounded:
        yield "Some weights were already in 16 bits, so what their rounding lost is not in these figures."
    near = [layer.name for layer in report.layers if FP16_LIMIT / 2 < layer.peak <= FP16_LIMIT]
    if near and report.safe and report.precision == "fp16":
        yield f"Outputs of {listing(near)} are within a factor of 2 of fp16's limit. Other inputs may overflow."

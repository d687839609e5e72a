"""Each report as people read it."""

import math
from collections import Counter, defaultdict
from typing import Any

from rich.filesize import decimal

from mpcore._errors import listing
from mpcore.cli.inspection import FAULTS, label
from mpcore.cli.terminal import Report, facts, line, table

_ROWS = 200  # Without --all.
_FINDINGS = {
    "non_finite": "not finite",
    "weights_overflow_fp16": "of the weights too large for fp16 (use bf16, or keep_fp32)",
    "weights_flush_fp16": "of the weights so small that fp16 rounds them to 0",
    "slots_overflow_fp16": "of the moments too large for fp16 (keep them in fp32, as mpcore does)",
    "slots_flush_fp16": "of the moments that fp16 would flush to 0 (keep them in fp32, as mpcore does)",
}


def inspection(report: Report, everything: bool) -> None:
    rows = report["tensors"]
    kinds = ", ".join(_count(count, kind) for kind, count in Counter(row["kind"] for row in rows).items())
    summary = {
        "File": ", ".join(report["files"]),
        "Format": f"{report['format']}, saved from {report['framework']}",
        "Parameters": f"{report['parameters']:,}",
        "Tensors": f"{kinds or 'none'}; {decimal(sum(row['bytes'] for row in rows))}",
    }
    for index, optimizer in enumerate(report["optimizers"]):
        suffix = f" {index}" if len(report["optimizers"]) > 1 else ""
        summary |= {name + suffix: text for name, text in _optimizer(optimizer, everything).items()}
    if extra := report["extra"]:
        shown = list(extra.items())[: None if everything else 8]
        summary["Extra"] = _pairs({key.removeprefix("extra."): value for key, value in shown})
        summary["Extra"] += f" and {len(extra) - len(shown)} more" * (len(shown) < len(extra))
    facts(summary)
    _tensors(rows, everything)
    if health := report["health"]:
        line("")
        _health(health, is_whole=all(note["kind"] == "exact" for note in report["notes"]))
    _notes(report)


def _optimizer(optimizer: Report, everything: bool) -> dict[str, str]:
    policy, scaler, groups = optimizer["policy"], optimizer["scaler"], optimizer["groups"]
    kept = f", keep_fp32 {listing(policy['keep_fp32'])}" if policy["keep_fp32"] else ""
    found = {
        "Policy": f"{policy['dtype']}, master {policy['master']}{kept}",
        "Scaler": f"scale {_number(scaler['scale'])}; {_count(scaler['steps'], 'step')}, {scaler['skips']:,} skipped, "
        f"{scaler['clean']:,} clean toward the next growth{'; stalled' * optimizer['stalled']}",
    }
    if optimizer["overflowed"]:
        found["Last overflow"] = listing(optimizer["overflowed"])
    for index, group in enumerate(groups[: None if everything else 8]):
        name = f"{group['rule']} ({group['optimizer']})" if group["rule"] else f"unknown ({group['optimizer']})"
        title = f"Rule {index + 1}/{len(groups)}" if len(groups) > 1 else "Rule"
        found[title] = f"{name} on {_count(len(group['names']), 'tensor')}. {_pairs(group['options'])}"
    return found


def _tensors(rows: list[Report], everything: bool) -> None:
    by_name = defaultdict(list)
    for row in rows:
        by_name[row["name"]].append(row)
    cells = []
    for first, *others in _first(list(by_name.values()), everything):
        slots = ", ".join(row["slot"] for row in (first, *others) if row["slot"] is not None)
        largest = f"{first['max_abs']:.3g}" if "max_abs" in first else None
        cells.append((first["name"], first["kind"], first["dtype"], list(first["shape"]), largest, slots))
    table(("Name", "Kind", "Dtype", "Shape", "Max abs", "Slots"), cells, numeric=["Max abs"])
    _more(len(by_name), everything)


def _health(health: Report, *, is_whole: bool) -> None:
    if health["ok"] and is_whole:
        line("Healthy: every value is finite, and no weight is too large for fp16.", "green")
    elif health["ok"]:
        line("Every value that was read is finite, and no weight is too large for fp16.")
    if health["empty"]:
        line("Unhealthy: weights are missing or empty.", "red")
    for finding, text in _FINDINGS.items():
        if values := health[finding]["values"]:
            lead, style = ("Unhealthy", "red") if finding in FAULTS else ("Note", "")
            line(f"{lead}: {_count(values, 'value')} {text}, in {listing(health[finding]['tensors'])}.", style)


def verification(report: Report) -> None:
    for file in report["files"]:
        if file["ok"]:
            proof = "every checksum matches" if file["checksummed"] else "all is readable, but it has no checksums"
            line(f"OK {file['file']} ({file['format']}): {proof}.", "green")


def comparison(report: Report, everything: bool) -> None:
    tensors, settings = report["tensors"], report["settings"]
    facts({"a": report["a"], "b": report["b"]})
    cells = (
        (
            label(row),
            row["kind"],
            " / ".join(dict.fromkeys(filter(None, (row["a"], row["b"])))),
            _change(row),
            f"{row['max_abs_diff']:.3g}" if "size" in row else None,
        )
        for row in _first(tensors, everything)
    )
    table(("Tensor", "Kind", "a / b", "Change", "Max abs diff"), cells, numeric=["Max abs diff"])
    _more(len(tensors), everything)
    sides = [(row["name"], *(_side(row, side) for side in "ab")) for row in _first(settings, everything)]
    table(("Setting", "a", "b"), sides)
    _more(len(settings), everything)
    line("")
    for note in report["notes"]:
        line(f"Note: {note}")
    if report["equal"]:
        line(f"Equal: {_count(report['compared'], 'tensor')} compared.", "green")
    else:
        line(f"Different: {_count(len(tensors), 'tensor')} and {_count(len(settings), 'setting')}.", "red")


def _change(row: Report) -> str:
    return f"{row['differing']:,} of {_count(row['size'], 'value')}" if "size" in row else str(row["change"])


def _side(row: Report, side: str) -> str:
    return "(absent)" if row["change"] not in ("value", f"only in {side}") else str(row[side])


def conversion(report: Report) -> None:
    line(f"Wrote {' and '.join(report['outputs'])} from {', '.join(report['sources'])} ({report['format']}).", "green")
    _notes(report)


def config(report: Report) -> None:
    policy = report["policy"]
    summary = {
        "File": report["file"],
        "Read as": report["dialect"],
        "dtype": policy["dtype"],
        "master": policy["master"],
        "slots": policy.get("slots", "fp32"),
    }
    summary["keep_fp32"] = ", ".join(policy["keep_fp32"]) or "none"
    summary["clip_norm"] = policy["clip_norm"] or "none"
    scaler = report["scaler"]
    if scaler["min_scale"] < scaler["max_scale"]:
        summary |= {"loss_scale": "dynamic"} | {f"  {key}": _number(value) for key, value in scaler.items()}
    else:
        summary["loss_scale"] = "none" if scaler["init_scale"] == 1 else f"static, {_number(scaler['init_scale'])}"
    facts(summary)
    table(("Ignored", "Why"), list(report["ignored"].items())[:_ROWS])
    table((f"Differs from {report['dialect']}",), [(text,) for text in report["differs"]])
    if report["unrelated"]:
        line("")
        line(f"Not about precision: {listing(report['unrelated'], 12)}.", "dim")


def _notes(report: Report) -> None:
    for note in report["notes"]:
        line(f"{note['kind'].capitalize()}: {note['text']}", "" if note["kind"] == "exact" else "yellow")


def _first(rows: list[Any], everything: bool) -> list[Any]:
    return rows if everything else rows[:_ROWS]


def _more(count: int, everything: bool) -> None:
    if count > _ROWS and not everything:
        line(f"And {count - _ROWS:,} more: pass --all.", "dim")


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _pairs(values: Report) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def _number(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    fraction, exponent = math.frexp(value)
    return f"{value:.10g} (2^{exponent - 1})" if fraction == 0.5 and abs(exponent) > 8 else f"{value:.10g}"

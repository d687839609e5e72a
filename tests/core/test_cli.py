"""The command line, as people and scripts use it."""

import dataclasses
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from mpcore import Checkpoint, ConfigError, Policy
from mpcore._dtypes import narrow
from mpcore._stats import Progress
from mpcore.checkpoint import schema
from mpcore.checkpoint.tensor import Stored, from_numpy
from mpcore.cli import main, rearranging, terminal

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
INF, NAN = float("inf"), float("nan")


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*words):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, words)))
        return Result(exit.value.code or 0, *capsys.readouterr())

    return run


def tensor(values):
    if isinstance(values, Stored):
        return values
    return from_numpy(values if isinstance(values, np.ndarray) else np.array(values, np.float32))


def save(path, weights, v=None, *, lr=0.5, extra=None, buffers=None, framework="torch"):
    state = {name: schema.State(3, {"v": tensor(values)}) for name, values in (v or {}).items()}
    group = schema.Group(tuple(state), "RMSprop", "rmsprop", {"lr": lr}, lr, {})
    optimizers = [schema.Optimizer(Progress.start(Policy("fp16")), [group], state)] if v else []
    entries = [{name: schema.Entry(tensor(x)) for name, x in named.items()} for named in (weights, buffers or {})]
    schema.write(path, schema.Contents(framework, *entries, optimizers, extra))
    return path


def flip_last_byte(path):
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_inspect_shows_tensors_rule_and_scaler(run):
    save("a", {"fc.weight": [[1, -3]]}, {"fc.weight": [[1, 2]]}, extra={"epoch": 7, "best": INF})
    code, out, _ = run("inspect", "a", "--check")
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert code == 0
    assert {"fc.weight weight fp32 [1, 2] 3 v", "Rule rmsprop (RMSprop) on 1 tensor. lr=0.5"} <= set(rows)
    assert all(text in out for text in ("scale 65536 (2^16)", "epoch=7", "Healthy"))

    report = run("--json", "inspect", "a").json
    assert report["optimizers"][0]["scaler"] == Checkpoint.read("a").scaler
    assert (report["parameters"], report["extra"]) == (2, {"extra.epoch": 7, "extra.best": "inf"})
    assert run("inspect", "a", "--quick", "--json").json["health"] is None


def test_health_counts_what_a_cast_to_fp16_really_does(run):
    edges = [65504, 65519.99, 65520, -1e9, 2.0**-25, -(2.0**-25) * 1.0001, 1e-30, 0, INF, -INF, NAN]
    values = np.tile(np.array(edges, np.float32), 30_000)  # Several pieces.
    brain = Stored("BF16", (2,), lambda: narrow(np.array([1e10, NAN], np.float32), "bf16"))
    save("a", {"w": values, "b": brain}, {"w": values}, buffers={"n": np.array(10**6), "var": [1e6], "e": []})
    with np.errstate(over="ignore"):
        half = values.astype(np.float16)
    overflow, flush = int((np.isinf(half) & np.isfinite(values)).sum()), int(((half == 0) & (values != 0)).sum())

    result = run("inspect", "a", "--json")
    assert result.json["health"] == {
        "ok": False,
        "empty": False,
        "non_finite": {"values": 2 * 90_000 + 1, "tensors": ["w", "b", "w:v"]},
        "weights_overflow_fp16": {"values": overflow + 1, "tensors": ["w", "b"]},
        "weights_flush_fp16": {"values": flush, "tensors": ["w"]},
        "slots_overflow_fp16": {"values": overflow, "tensors": ["w:v"]},
        "slots_flush_fp16": {"values": flush, "tensors": ["w:v"]},
    }
    assert (result.code, result.err, run("inspect", "a", "--check").code) == (0, "", 1)


def test_small_moments_are_noted_but_healthy(run):
    code, out, _ = run("inspect", save("a", {"w": [1]}, {"w": [1e-9]}), "--check")
    assert (code, "1 value of the moments that fp16 would flush" in out) == (0, True)


def test_a_long_table_is_cut_unless_all_is_asked_for(run):
    save("a", {f"w{index}": [1] for index in range(203)})
    assert "And 3 more" in run("inspect", "a").out
    assert "w202" in run("inspect", "a", "--all").out


def test_verify_tells_sound_from_damaged_from_missing(run):
    save("good", {"w": [1]})
    flip_last_byte(save("bad", {"w": [1]}))
    Path("short").write_bytes(Path("good").read_bytes()[:-1])
    assert [run("verify", name).code for name in ("good", "bad", "short", "absent")] == [0, 1, 1, 2]
    result = run("verify", "bad", "good", "--json")
    assert (result.code, [file["ok"] for file in result.json["files"]]) == (1, [False, True])
    assert "'weights/w' is damaged" in result.err
    for words in (["inspect", "bad"], ["diff", "good", "bad"], ["convert", "bad", "-o", "out"]):
        code, _, err = run(*words)
        assert (code, "'bad'" in err, "damaged" in err) == (2, True, True)
    assert sorted(os.listdir()) == ["bad", "good", "short"]


def test_diff_names_every_kind_of_change(run):
    same = {"same": [NAN, INF, 1]}
    save("a", same | {"w": [1, 2, 3], "s": [1], "d": [1], "n": [1], "x": [1]}, {"w": [0, 0, 0]}, extra={"epoch": 1})
    changed = {"w": [1, 2.5, 2], "s": [[1]], "d": np.ones(1, np.float16), "n": [NAN], "y": [1]}
    save("b", same | changed, {"w": [0, 0, 1e-9]}, lr=0.25)
    result = run("diff", "a", "b", "--json")
    found = {(row["name"], row["slot"]): (row["change"], row.get("max_abs_diff")) for row in result.json["tensors"]}
    assert result.code == 1
    assert found == {
        ("w", None): ("values", 1),
        ("w", "v"): ("values", float(np.float32(1e-9))),
        ("s", None): ("shape", None),
        ("d", None): ("dtype", None),
        ("n", None): ("values", "inf"),
        ("x", None): ("only in a", None),
        ("y", None): ("only in b", None),
    }
    settings = {row["name"]: (row["a"], row["b"]) for row in result.json["settings"]}
    assert (settings["optimizers[0].groups[0].options.lr"], settings["extra.epoch"]) == ((0.5, 0.25), (1, None))
    assert "2 of 3 values" in run("diff", "a", "b").out
    assert run("diff", "a", "a").code == 0


def test_diff_takes_tolerances_and_can_leave_the_optimizer_out(run):
    save("a", {"w": [1, 100]}, {"w": [1, 1]}, buffers={"n": np.array(2**60)})
    save("b", {"w": np.array([1, 100.125], np.float16)}, {"w": [1, 2]}, buffers={"n": np.array(2**60)})
    save("c", {"w": [1, 100]}, buffers={"n": np.array(2**60 + 1)})
    options = [[], ["--atol", 0.125], ["--rtol", 0.002], ["--rtol", 0.001]]
    assert [run("diff", "a", "b", "--weights-only", *more).code for more in options] == [1, 0, 0, 1]
    assert run("diff", "a", "b", "--rtol", 0.002).code == run("diff", "a", "c", "--weights-only", "--atol", 9).code == 1


def test_diff_matches_names_and_layouts_between_frameworks(run):
    weight = np.arange(6, dtype=np.float32).reshape(2, 3)
    counter = {"bn.num_batches_tracked": np.array(3)}
    save("torch", {"fc.weight": weight}, {"fc.weight": weight + 1}, buffers=counter)
    save("flax", {"params.fc.kernel": weight.T}, {"params.fc.kernel": weight.T + 1}, framework="jax")
    save("more", {"params.fc.kernel": weight.T + np.float32(0.5), "params.fc.bias": [1, 1]}, framework="jax")
    save("other", {"head.kernel": weight.T}, framework="jax")
    assert run("diff", "torch", "flax").code == run("diff", "flax", "torch").code == 0
    changes = {
        row["name"]: row["change"] for row in run("diff", "more", "torch", "--weights-only", "--json").json["tensors"]
    }
    assert changes == {"fc.weight": "values", "params.fc.bias": "only in a"}
    assert "compared as they are" in run("diff", "torch", "other").out


def test_diff_takes_the_learning_rate_out_of_a_momentum(run):
    for framework, velocity, step in [("torch", 8, None), ("mxnet", 2, 3), ("jax", 2, 3)]:
        group = schema.Group(("w",), "sgd", "sgd", {"lr": 0.5, "lr_in_momentum": framework == "mxnet"}, 0.25, {})
        progress = Progress.start(Policy("fp32"))
        progress = progress._replace(scaler=progress.scaler._replace(steps=3))
        saved = schema.Optimizer(progress, [group], {"w": schema.State(step, {"velocity": tensor([velocity])})})
        schema.write(framework, schema.Contents(framework, {"w": schema.Entry(tensor([1]))}, {}, [saved]))
    report = run("diff", "torch", "mxnet", "--json").json
    assert (report["tensors"], [row["name"].split(".")[-1] for row in report["settings"]]) == ([], ["lr_in_momentum"])
    assert run("diff", "mxnet", "jax", "--json").json["tensors"]


def test_old_files_are_shown_checked_converted_and_compared(run):
    apex, mxnet = DATA / "apex" / "o2_adam_with_masters.pt", DATA / "mxnet" / "lamb2_amp"
    run_files = [mxnet.with_suffix(".params"), mxnet.with_suffix(".states")]
    assert [file["checksummed"] for file in run("verify", apex, *run_files, "--json").json["files"]] == [
        True,
        False,
        False,
    ]
    assert run("convert", apex, "-o", "apex").code == run("diff", apex, "apex").code == 0
    assert run("inspect", apex, "--json").json["optimizers"][0]["scaler"] == Checkpoint.read("apex").scaler

    assert "<unnamed>.0" in run("inspect", *run_files).out
    code, _, err = run("convert", *run_files, "-o", "mxnet")
    assert (code, "--order" in err, Path("mxnet").exists()) == (2, True, False)
    Path("order").write_text("# as sorted\r\n0.bias\r\n 0.weight \r\n\r\n1.bias\r\n1.weight", encoding="utf-16")
    code, out, _ = run("convert", *run_files, "-o", "mxnet", "--order", "order")
    assert (code, "Lost: " in out, len(Checkpoint.read("mxnet").slots)) == (0, True, 4)


def test_convert_overwrites_only_when_forced(run):
    save("a", {"w": [1]})
    Path("out").write_text("precious")
    code, _, err = run("convert", "a", "-o", "out")
    assert (code, "--force" in err, Path("out").read_text()) == (2, True, "precious")
    assert run("convert", "a", "-o", "out", "--force", "--json").json["outputs"] == ["out"]
    assert Path("out").read_bytes() == Path("a").read_bytes()


def test_convert_renames_and_rearranges_for_another_framework(run):
    weight = np.arange(6, dtype=np.float32).reshape(2, 3)
    save("a", {"fc.weight": weight})
    save("expected", {"head.kernel": weight.T[::-1]}, framework="jax")
    words = ["--to", "Flax", "--rename", "fc.weight=head.kernel", "--layout", "head.kernel=transpose.flip(0)"]
    (output,) = run("convert", "a", "-o", "out", *words, "--json").json["outputs"]
    assert run("diff", output, "expected", "--weights-only").code == 0


def test_a_layout_is_a_chain_of_numpys_rearrangements():
    array = np.arange(24).reshape(2, 12)
    found = rearranging.parse("Reshape(2, 3, 4).transpose(2,1,0).flip(0,).reshape(-1,2).transpose")(array)
    np.testing.assert_array_equal(found, array.reshape(2, 3, 4).transpose(2, 1, 0)[::-1].reshape(-1, 2).T)
    for how in ("", "sum()", "reshape(2,,3)", "transpose(1,0", "__import__('os')"):
        with pytest.raises(ConfigError, match="expected transpose, reshape or flip"):
            rearranging.parse(how)


def test_config_shows_the_policy_and_its_notes(run):
    Path("ds.json").write_text('{"fp16": {"enabled": "auto", "initial_scale_power": 32, "opt_level": "O2"}}')
    result = run("config", "ds.json", "--json")
    assert (result.code, "--precision" in result.json["error"], "--precision" in result.err) == (2, True, True)
    code, out, err = run("config", "ds.json", "--precision", "fp16")
    assert (code, err) == (0, "")
    assert all(text in out for text in ("4294967296 (2^32)", "fp16.opt_level", "one step more"))
    report = run("config", "ds.json", "-p", "bf16", "--json").json
    assert report["policy"] == json.loads(json.dumps(dataclasses.asdict(Policy("bf16", master="copy"))))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["inspekt"], "inspekt"),
        (["diff", "a"], "Missing argument"),
        (["diff", "a", "a", "--atol", "-1"], "--atol"),
        (["inspect", "a", "--quick", "--check"], "--quick"),
        (["inspect", "a", "--order", "absent"], "--order 'absent'"),
        (["convert", "a", "-o", "b", "--to", "onnx"], "found 'onnx'"),
        (["convert", "a", "-o", "b", "--rename", "w"], "'='"),
        (["convert", "a", "-o", "b", "--rename", "w=x", "--rename", "w=y"], "twice"),
        (["convert", "a", "-o", "b", "--rename", "v=x"], "mpcore: --rename: expected a name"),
        (["convert", "a", "-o", "b", "--layout", "v=flip"], "mpcore: layout: expected names"),
        (["config", "a"], "a binary file"),
    ],
)
def test_a_wrong_command_line_exits_with_2(run, words, message):
    save("a", {"w": [1]})
    code, out, err = run(*words)
    assert (code, out, message in err) == (2, "", True)


def test_names_stay_plain_text_in_a_terminal(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "300")
    name = "[red]:smile:[/x]\x1b]0;t\x07\r\n\u202e\x9b"
    path = save(name.replace("/", ""), {name: [NAN]}, {name: [1]}, extra={name: name})
    save("b", {"w": [1]})
    Path("ds.json").write_text(json.dumps({"fp16": {"enabled": True, name: 1}, name: 2}))
    for words in (
        ["inspect", path],
        ["diff", path, "b"],
        ["config", "ds.json"],
        ["verify", name],
        ["config", "a", name],
    ):
        _, out, err = run(*words)
        assert r"[red]:smile:[/x]\x1b]0;t\x07" in out + err
        assert not any(
            part in out + err
            for part in ("\x1b]", "\x07", "\r", "\u202e", "\x9b", "\N{SMILING FACE WITH OPEN MOUTH AND SMILING EYES}")
        )
    assert run("inspect", path, "--json").json["tensors"][0]["name"] == name


def test_at_80_columns_no_line_is_longer_and_no_name_is_cut(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    name = "model.layers.10.post_attention_layernorm.weight"
    save("a", {name: [1e-9] * 1000}, {name: [1e-9] * 1000})
    save("b", {name: [2] * 1000})
    for words in (["inspect", "a"], ["diff", "a", "b"], ["convert", "a", "-o", "c", "--rename", "x=y"]):
        _, out, err = run(*words)
        assert name in out + err
        assert max(map(len, (out + err).splitlines())) <= 80


def test_progress_shows_only_on_a_terminal_and_for_large_files(run, monkeypatch):
    save("a", {"w": [1, 2]})
    commands = [["verify", "a"], ["inspect", "a"], ["diff", "a", "a"], ["convert", "a", "-o", "b", "-f"]]
    for on_terminal, large, shown in [("1", 8, True), ("1", 9, False), ("0", 8, False)]:
        monkeypatch.setenv("TTY_COMPATIBLE", on_terminal)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(terminal, "LARGE", large)
        for words in commands:
            result = run(*words, "--json")
            assert (bool(result.err), bool(result.json)) == (shown, True)


def test_one_tensor_is_in_memory_at_a_time(run):
    values = np.ones(2_000_000, np.float32)
    save("a", dict.fromkeys("abcde", values))
    for words, tensors in [(["verify", "a"], 0), (["inspect", "a"], 1), (["diff", "a", "a"], 2)]:
        tracemalloc.start()
        code, peak = run(*words).code, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (code, peak < (tensors + 0.5) * values.nbytes) == (0, True)


def test_the_module_runs_in_an_ascii_locale_and_into_a_closed_pipe(tmp_path):
    command = [sys.executable, "-m", "mpcore", "inspect", save(tmp_path / "a", {"tête": [1]})]
    out = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"t\xeate" in out
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_the_core_imports_no_parser_and_the_command_no_framework():
    code = (
        "import sys, mpcore; print({'typer', 'rich', 'yaml', 'tomllib', 'tomli_w'} & set(sys.modules)); "
        "import mpcore.cli; print({'torch', 'jax', 'mxnet', 'numba', 'tomli_w'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\nset()\n"


def test_diff_compares_under_a_rename(run):
    save("a", {"old.w": [[1, 2], [3, 4]], "b": [5]}, {"old.w": [[1, 1], [2, 2]]})
    save("b", {"new.w": [[1, 3], [2, 4]], "b": [5]}, {"new.w": [[1, 2], [1, 2]]})
    assert run("diff", "a", "b", "--rename", "old=new").code == 1
    assert run("diff", "a", "b", "--rename", "old=new", "--layout", "new.w=transpose", "--json").json["compared"] == 3
    assert run("diff", "a", "b", "--rename", "old=new", "--layout", "new.w=transpose").code == 0
    assert "found 'olde'" in run("diff", "a", "b", "--rename", "olde=new").err


@pytest.mark.parametrize("slots", ["m,v", " m , v ", "m v", "(m, v)", "state1=v, state0 = m"])
def test_convert_names_a_users_optimizer_and_its_slots(slots, run):
    files = [DATA / "mxnet" / f"lamb2_amp.{kind}" for kind in ("params", "states")]
    assert run("convert", *files, "--usual-order", "-o", "own").code == 0
    assert "--slots m,v" in run("convert", "own", "-o", "lamb", "--optimizer", "lamb").err
    assert "Exact" not in run("convert", "own", "-o", "lamb", "--optimizer", "LAMB", "--slots", slots).out
    before, after = (Checkpoint.read(name) for name in ("own", "lamb"))
    assert (after.rule["name"], after.rule["options"]["weight_decay"]) == ("lamb", 0.01)
    np.testing.assert_equal(after.slots["0.weight"]["v"], before.slots["0.weight"]["state1"])

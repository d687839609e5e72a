"""The file format: its golden file, its values, and what damage and failures do to it."""

import collections
import errno
import json
import math
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mpcore import Checkpoint, CheckpointError, LossScale, Policy
from mpcore.checkpoint import container, schema
from mpcore.checkpoint.tensor import Stored, from_numpy

GOLDEN = Path(__file__).parents[1] / "data" / "golden-v1.safetensors"
QUICK = settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])


def write(path, extra=None, **weights):
    entries = {name: schema.Entry(x if isinstance(x, Stored) else from_numpy(x)) for name, x in weights.items()}
    with container.about(path, "write"):
        schema.write(path, schema.Contents("test", entries, {}, [], extra))


def read_all(path):
    saved = Checkpoint.read(path)
    saved.write(path.with_suffix(".copy"))
    return dict(saved.weights), saved.extra, saved.rule, saved.scaler, [dict(x) for x in saved.slots.values()]


def rewrite_header(path, change, *, checksum=True):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    change(header := json.loads(data[8 : 8 + length]))
    if checksum:
        header["__metadata__"]["crc32"] = container.header_checksum(header)
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data[8 + length :])


def test_the_golden_file_of_version_1_opens_whole(path):
    saved = Checkpoint.read(GOLDEN)
    assert list(saved.weights) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert list(saved.buffers) == ["1.running_mean", "1.running_var", "1.num_batches_tracked"]
    # One AdamW step, at a rate of 0.125 and with no decay, on gradients of 0.5.
    np.testing.assert_allclose(saved.weights["0.weight"], [[0.8751, 1.875], [2.875, 3.875]], rtol=1e-6)
    np.testing.assert_allclose(
        [saved.slots["0.bias"]["m"], saved.slots["0.bias"]["v"]], [[0.05] * 2, [2.5e-4] * 2], rtol=1e-6
    )
    assert saved.policy == Policy("fp16", master="copy", loss_scale=LossScale(init_scale=1024))
    assert saved.scaler == {"scale": 512, "clean": 1, "credit": 1, "steps": 1, "skips": 1, "streak": 0}
    assert (saved.rule["name"], saved.rule["options"]["beta2"], saved.rule["last_lr"]) == ("adamw", 0.999, 0.125)
    extra = saved.extra
    assert extra.pop("order").tolist() == [2, 0, 1]
    assert extra == {"epoch": 3, "best": math.inf, "milestones": {30: (1, None)}}
    saved.write(path)
    assert path.read_bytes() == GOLDEN.read_bytes()


def test_a_stock_reader_opens_it_and_a_stock_writer_may_lay_it_out_anew(path):
    with safetensors.safe_open(GOLDEN, "np") as file:
        tensors, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
    safetensors.numpy.save_file(tensors, path, metadata)
    np.testing.assert_array_equal(Checkpoint.read(path).weights["0.weight"], tensors["weights/0.weight"])


def test_arrays_of_any_layout_keep_their_values(path):
    base = np.arange(12.0).reshape(3, 4)
    arrays = {"t": base.T, "gaps": base[:, ::2], "big": base.astype(">f4"), "none": base[:0], "one": np.array(True)}
    write(path, **arrays)
    for name, found in Checkpoint.read(path).weights.items():
        assert (found.shape, found.tolist()) == (arrays[name].shape, arrays[name].tolist())


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(max_size=9)
KEYS = SCALARS | st.tuples(SCALARS, SCALARS)
VALUES = st.recursive(
    SCALARS | st.sets(KEYS, max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@QUICK
@given(VALUES)
def test_nested_values_come_back_equal(path, value):
    write(path, value)
    found = Checkpoint.read(path).extra
    assert (found, type(found)) == (value, type(value))


def test_special_values_keep_their_types(path):
    values = [collections.Counter({3: 2}), collections.OrderedDict(a=1), np.float32(0.1), 10**5000, {"tuple": [1]}]
    write(path, [*values, math.nan])
    *found, nan = Checkpoint.read(path).extra
    assert [(x, type(x)) for x in found] == [(x, type(x)) for x in values]
    assert math.isnan(nan)


def test_the_deepest_nesting_allowed_comes_back(path):
    value = 0
    for _ in range(64):
        value = {"k": value}
    write(path, value)
    assert Checkpoint.read(path).extra == value
    with pytest.raises(CheckpointError, match="at most 64 levels"):
        write(path, [value])


@pytest.mark.parametrize("value", [object(), print, np.array(["a"]), np.array([None])])
def test_a_value_that_needs_pickle_is_named(path, value):
    with pytest.raises(CheckpointError, match=r"extra\['a'\]\[0\]: expected"):
        write(path, {"a": [value]})
    assert not list(path.parent.iterdir())


def test_every_flipped_bit_and_every_cut_is_found(path):
    write(path, {"n": 1e-8}, w=np.arange(3, dtype=np.float32))
    data = path.read_bytes()
    for position in range(len(data)):
        flipped = data[:position] + bytes([data[position] ^ 1 << position % 8]) + data[position + 1 :]
        for damaged in (flipped, data[:position], data + bytes(position + 1)):
            path.write_bytes(damaged)
            with pytest.raises(CheckpointError):
                dict(Checkpoint.read(path).weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: h["__metadata__"].update(version="2"), "version 1, found '2'.* upgrade"),
        (lambda h: h["__metadata__"].update(tensors=h["__metadata__"]["tensors"].replace("plain", "int8")), "'int8'"),
        (lambda h: h["weights/w"].update(dtype="F4"), "unknown dtype 'F4'"),
        (lambda h: h["weights/w"].update(shape=[2**40], data_offsets=[0, 2**42]), "cut short"),
        (lambda h: h["weights/w"].update(shape=[2**40, 2**40]), "impossible shape"),
        (lambda h: h["weights/w"].update(shape=[-3]), "impossible shape"),
        (lambda h: h["weights/w"].update(shape=[4]), "expected offsets"),
        (lambda h: h["__metadata__"].update(manifest="[" * 100_000), "manifest is damaged"),
    ],
)
def test_a_header_that_cannot_be_right_is_refused_at_once(path, change, message):
    write(path, w=np.zeros(3, np.float32))
    rewrite_header(path, change)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.read(path)


def test_other_files_are_told_apart(path):
    for data, message in [(b"PK\x03\x04" + bytes(20), "own loader"), (b"\xff" * 8 + b"{}", "claims"), (b"", "0 bytes")]:
        path.write_bytes(data)
        with pytest.raises(CheckpointError, match=message):
            Checkpoint.read(path)
    safetensors.numpy.save_file({"w": np.zeros(1)}, path)
    for target, message in [
        (path, "plain safetensors"),
        (path.parent, "folder"),
        ("\0", "expected a path"),
        (path.parent / "no", "No such file"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            Checkpoint.read(target)


JUNK = st.sampled_from([None, -1, 10**30, 0.5, "", "\x1b[2J", [], [[]], {}, {"tensor": "x"}, {"dict": [[[], 1]]}])


@settings(QUICK, max_examples=300)
@given(st.data())
def test_a_wrong_manifest_gives_only_our_error_in_plain_text(path, data):
    def spoil(header):
        node = manifest = json.loads(header["__metadata__"]["manifest"])
        while True:
            key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
            if not (node[key] and isinstance(node[key], dict | list) and data.draw(st.integers(0, 5))):
                break
            node = node[key]
        node[key] = data.draw(JUNK)
        header["__metadata__"]["manifest"] = json.dumps(manifest)

    path.write_bytes(GOLDEN.read_bytes())
    rewrite_header(path, spoil)
    message = ""
    try:
        read_all(path)
    except CheckpointError as error:
        message = str(error)
    assert message.isprintable()


def test_a_full_disk_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(path, "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CheckpointError, match=r"run\.safetensors.*No space left"):
        write(path, "new")
    assert (Checkpoint.read(path).extra, list(path.parent.iterdir())) == ("old", [path])


def test_a_kill_leaves_the_old_file_and_the_next_save_clears_up(path):
    code = f"""
import os, numpy as np
from mpcore.checkpoint import schema, tensor
first, fatal = tensor.from_numpy(np.ones(1 << 20)), tensor.Stored("F32", (1,), lambda: os.kill(os.getpid(), 9))
schema.write({str(path)!r}, schema.Contents("test", {{"a": schema.Entry(first), "b": schema.Entry(fatal)}}, {{}}, []))
"""
    write(path, "old")
    assert subprocess.run([sys.executable, "-c", code], cwd=GOLDEN.parents[2]).returncode == -signal.SIGKILL
    assert (Checkpoint.read(path).extra, len(list(path.parent.iterdir()))) == ("old", 2)
    (unnamed := path.with_name(f".{path.name}.{'0' * 16}.partial")).touch()  # An earlier release's, from long ago.
    os.utime(unnamed, (0, 0))
    write(path, "new")
    assert list(path.parent.iterdir()) == [path]


def test_a_save_does_not_disturb_one_in_progress_or_an_open_reader(path):
    def meanwhile():
        write(path, "inner")
        return np.zeros(1, np.float32)

    write(path, w=np.ones(2))
    reader = Checkpoint.read(path)
    write(path, "outer", a=np.ones(1 << 16), b=Stored("F32", (1,), meanwhile))
    assert Checkpoint.read(path).extra == "outer"
    assert reader.weights["w"].tolist() == [1, 1]


def test_a_save_goes_through_a_link_and_keeps_the_files_mode(path):
    write(path)
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    write(link, "new")
    assert (link.is_symlink(), Checkpoint.read(path).extra, path.stat().st_mode & 0o777) == (True, "new", 0o640)

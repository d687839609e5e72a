"""Old files, found by content and converted with no framework."""

import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from mpcore import Checkpoint, CheckpointError
from mpcore.checkpoint import sources
from mpcore.checkpoint.conversion import convert
from mpcore.checkpoint.foreign.request import Hints
from mpcore.checkpoint.parsers import inert_pickle
from tests import fuzzing

ROOT = Path(__file__).parents[2]
DATA, PUBLIC = ROOT / "tests" / "data", ROOT.parent / "shared" / "public" / "checkpoints"
PLAIN, MASTERED = DATA / "apex" / "o2_adam.pt", DATA / "apex" / "o2_adam_with_masters.pt"
LAMB2 = [DATA / "mxnet" / f"lamb2_amp.{suffix}" for suffix in ("params", "states")]
NAMES = tuple(f"{layer}.{leaf}" for layer in "024" for leaf in ("weight", "bias"))


def notes(done, kind):
    return " ".join(note.text for note in done.notes if note.kind == kind)


def test_masters_prove_the_names(path):
    done = convert(MASTERED, path)
    assert (done.format, notes(done, "lost"), notes(done, "approximate")) == ("torch zip (apex)", "", "")
    saved = Checkpoint.read(path)
    assert tuple(saved.slots) == NAMES
    assert (saved.scaler["scale"], saved.scaler["clean"], saved.scaler["steps"]) == (65536, 30, 30)
    assert (saved.rule["name"], saved.policy.dtype, saved.extra) == ("adam", "fp16", {"epoch": 3})
    assert all((x != x.astype(np.float16)).any() for x in saved.weights.values())


@pytest.mark.parametrize("source", [PLAIN, LAMB2], ids=["apex", "mxnet"])
def test_equal_shapes_prove_nothing(source, path):
    with pytest.raises(CheckpointError, match=r"no names.*--usual-order.*--order FILE.*--weights-only"):
        convert(source, path)
    assert not os.listdir(path.parent)
    with sources.opened(source, tolerant=True) as found:
        (saved,) = found.contents.optimizers
        assert "<unnamed>.0" in saved.state
        assert saved.groups[0].names == tuple(saved.state)
        assert ("masters for '0.weight', '0.bias', '2.weight' and 3 more" in notes(found, "lost")) == (source == PLAIN)
    convert(source, path, hints=Hints(weights_only=True))
    assert not Checkpoint.read(path).slots


@pytest.mark.parametrize("hints", [Hints(order=NAMES), Hints(usual_order=True)], ids=["order", "usual"])
def test_an_order_names_the_state_as_the_masters_do(hints, path, tmp_path):
    assert "no fp32 masters" in notes(convert(PLAIN, path, hints=hints), "lost")
    convert(MASTERED, tmp_path / "proven")
    np.testing.assert_equal(
        *({k: dict(x) for k, x in Checkpoint.read(p).slots.items()} for p in (path, tmp_path / "proven"))
    )


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (NAMES[:-1], "expected 6 parameters"),
        (NAMES[::-1], "has the shape"),
        ((*NAMES[2:4], *NAMES[:2], *NAMES[4:]), "master 0 rounds to '0.weight'"),
        ((*NAMES[:-1], "x"), "found 'x'"),
        ((*NAMES[:2], *NAMES[:2], *NAMES[4:]), "twice"),
    ],
)
def test_an_order_that_the_data_refutes_is_refused(order, message, path):
    with pytest.raises(CheckpointError, match=message):
        convert(MASTERED, path, hints=Hints(order=order))


def test_content_decides_and_no_framework_is_imported(tmp_path):
    copies = [tmp_path / name for name in ("a.params", "b.pt", "c.safetensors")]
    for copy, original in zip(copies, [MASTERED, *LAMB2[::-1]], strict=True):
        copy.write_bytes(original.read_bytes())
    code = (
        "import sys; from mpcore.checkpoint.conversion import *; a, b, c, out = sys.argv[1:]\n"
        "print(convert([b, c], out, hints=Hints(usual_order=True)).format)\n"
        "for to in TARGETS: convert(a, out + to, to=to)\n"
        "print({'torch', 'jax', 'flax', 'mxnet'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, *copies, tmp_path / "out"], cwd=ROOT, text=True)
    assert printed == "MXNet .states + MXNet .params\nset()\n"


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs the files of public projects")
@pytest.mark.parametrize(("name", "count"), [("2.1", 34), ("2.3", 33), ("2.3_torch", 35)])
def test_sockeye(name, count, path):
    assert ("torch" in convert(PUBLIC / f"sockeye_{name}.params", path).format) == ("torch" in name)
    assert len(Checkpoint.read(path).weights) == count


def test_plain_safetensors(path, tmp_path):
    tensors = {"a.weight": np.arange(6, dtype=np.float16).reshape(2, 3), "empty": np.zeros((0, 2)), "s": np.ones(())}
    safetensors.numpy.save_file(tensors, tmp_path / "plain")
    assert convert(tmp_path / "plain", path).format == "safetensors"
    np.testing.assert_equal(dict(Checkpoint.read(path).weights), tensors)


@pytest.mark.parametrize("to", [None, "torch", "mxnet", "flax"])
def test_an_output_is_kept_and_a_failure_leaves_none(to, tmp_path):
    data = bytearray(MASTERED.read_bytes())
    with zipfile.ZipFile(MASTERED) as archive:
        data[data.index(archive.read("o2_adam_with_masters/data/7"))] ^= 1  # In a moment, which is read last.
    (source := tmp_path / "source").write_bytes(data)
    (folder := tmp_path / "out").mkdir()
    with pytest.raises(CheckpointError, match="damaged: expected checksum"):
        convert(source, folder / "run", to=to)
    assert not os.listdir(folder)

    seen = []
    outputs = convert(MASTERED, folder / "run", to=to, progress=lambda *x: seen.append(x)).outputs
    assert seen[-1][0] == seen[-1][1] > 0
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert sorted(map(str, before)) == sorted(outputs)
    with pytest.raises(CheckpointError, match="--force"):
        convert(MASTERED, folder / "run", to=to)
    with pytest.raises(CheckpointError, match="damaged"):
        convert(source, folder / "run", to=to, overwrite=True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_our_own_format_converts_to_equal_bytes_and_can_be_renamed(path):
    golden = DATA / "golden-v1-torch.safetensors"
    convert(golden, path)
    assert path.read_bytes() == golden.read_bytes()
    convert(path, path, overwrite=True, rename={"": "net"})
    before, after = Checkpoint.read(golden), Checkpoint.read(path)
    assert [f"net.{name}" for name in before.slots] == list(after.slots)


@pytest.mark.parametrize(("layer", "doubt"), [("Conv_0", False), ("conv1", False), ("up", True), ("deconv", True)])
def test_a_kernel_that_may_be_a_transposed_convolution_is_not_called_exact(layer, doubt, path, tmp_path):
    safetensors.numpy.save_file({f"{layer}.kernel": np.ones((2, 2, 3, 3), np.float32)}, path)
    assert ("transposed convolution" in notes(convert(path, tmp_path / "out", to="torch"), "approximate")) == doubt


def test_a_pickle_past_the_limit_is_not_called_damaged(path, monkeypatch):
    monkeypatch.setattr(inert_pickle, "_MAX_INSTRUCTIONS", 100)
    with pytest.raises(CheckpointError, match=r"pt': expected a pickle of at most 100 instructions.*as tensors"):
        convert(PLAIN, path)


def header(**entry):
    text = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | entry}).encode()
    return struct.pack("<Q", len(text)) + text + bytes(4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "0 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "starts with b'<!DOCTYPE'"),
        (pickle.dumps(["a list", "of words"]), "pickle of something else"),
        (MASTERED.read_bytes()[:5000], "cut short"),
        (LAMB2[1].read_bytes(), "Pass the two together"),
        (header(shape=[2**30, 2**30]), "impossible shape"),
        (header(shape=[2**30], data_offsets=[0, 2**32]), "cut short"),
        (header(dtype="F4"), "'F4'"),
        (b"\x81\xa1a" * 100_000, "levels of nesting"),
        (b"\x81\xa1a\xdd\xff\xff\xff\xff\x01\x02", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_by_their_cause(content, message, path, tmp_path):
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        convert(path, tmp_path / "out")


def test_sources_that_make_no_run_are_refused(path, tmp_path):
    for source, message in [
        ([MASTERED, LAMB2[0]], "files of one run"),
        ([MASTERED, DATA / "golden-v1.safetensors"], "Pass it alone"),
        (DATA, "Name the files themselves"),
        (tmp_path / "absent", "No such file"),
        ([], "expected a path"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            convert(source, path)


@pytest.mark.parametrize("name", ["zip", "params", "states", "safetensors"])
def test_damage_raises_only_our_own_error(name, path, tmp_path):
    plain = safetensors.numpy.save({"a.weight": np.ones((2, 2), np.float32), "a.bias": np.ones(2, np.float16)})
    files = {"zip": [MASTERED], "params": LAMB2, "states": LAMB2[::-1]}.get(name, [])
    worked = set()
    for turn, data in enumerate(fuzzing.mutations(files[0].read_bytes() if files else plain, 100)):
        path.write_bytes(data)
        worked.add(fuzzing.use([path, *files[1:]], tmp_path / "out", turn))
    assert worked == {True, False}

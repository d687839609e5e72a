"""The examples, at small sizes. The language model is a tiny GPT-2 made here, so nothing is downloaded."""

import random
import re
import runpy
import signal
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
import torch

from mpcore import Checkpoint, Folder

EXAMPLES = Path(__file__).parents[2] / "examples"


def loopback():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]


def test_the_demo_resumes_exactly_where_a_naive_resume_spikes(tmp_path):
    command = [sys.executable, EXAMPLES / "resume_digits.py", "--steps", "400", "--more", "20"]
    output = subprocess.check_output(command, cwd=tmp_path, encoding="utf-8")
    unbroken, exact, naive = map(float, re.findall(r"Peak loss.*: (\S+)", output))
    assert exact == unbroken < naive / 5
    assert "path='numba'" in output
    assert (tmp_path / "out" / "resume.png").stat().st_size > 0


def test_the_diffusion_model_learns_as_under_autocast_resumes_and_exports(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["diffusion.py", "--steps", "150", "--out", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "diffusion.py"), run_name="__main__")
    is_exact, ours, theirs = re.findall(r": (\S+)", capsys.readouterr().out)
    assert is_exact == "True"
    assert float(ours) == pytest.approx(float(theirs), rel=0.005)
    assert float(ours) < 0.9
    with zipfile.ZipFile(tmp_path / "denoiser.pt2") as archive:
        assert not any(re.search(rb"mpcore\.|bfloat16", archive.read(name)) for name in archive.namelist())


def test_two_models_go_to_flax_and_back_on_one_curve(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["move_models.py", "--steps", "4"])
    with pytest.warns(UserWarning, match="training is not") as caught:
        runpy.run_path(str(EXAMPLES / "move_models.py"), run_name="__main__")
    assert all("'rnn." in str(each.message) for each in caught if each.category is UserWarning)
    outputs, curve, lstms_outputs, lstms_curve = map(float, re.findall(r"Largest .*: (\S+)", capsys.readouterr().out))
    assert max(outputs, curve, lstms_outputs) < 1e-5
    assert lstms_curve < 2e-3  # Its one bias in Flax trains half as fast as two.


def under_autocast(folder, tokens):
    """The example's losses, with PyTorch alone."""
    from transformers import GPT2LMHeadModel

    model, samples = GPT2LMHeadModel.from_pretrained(folder).train(), torch.tensor(tokens).unfold(0, 32, 1)
    opt, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), [0.0] * 40
    scheduler = torch.optim.lr_scheduler.LinearLR(opt, start_factor=0.1, total_iters=10)
    for step in range(40):
        for seed in range(3 * step, 3 * step + 3):
            torch.manual_seed(seed)
            sample = samples[torch.randint(len(samples), (1,))]
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(input_ids=sample, labels=sample).loss / 3
            loss.backward()
            losses[step] += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for call in (opt.step, opt.zero_grad, scheduler.step):
            call()
    return losses


def test_fine_tuning_follows_autocast_survives_a_kill_and_exports(tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Two ranks would need two.
    words = "the quick brown fox jumps over a lazy dog"
    (tmp_path / "text.txt").write_text(f"{words} " * 20)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words.split())}, "the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=9, n_positions=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")

    draw = random.Random(0)

    def run(checkpoint, *options, kill_at=None, how=signal.SIGKILL, ranks=1):
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback()] if ranks > 1 else []
        script = [EXAMPLES / "finetune_gpt2.py", "text.txt", "--model", "model", "--steps", "40", "--batch", "3"]
        command = [sys.executable, *torchrun, *script]
        losses = {}
        with subprocess.Popen(
            [*command, "--checkpoint", checkpoint, *options], cwd=tmp_path, stdout=subprocess.PIPE, text=True
        ) as process:
            for match in filter(None, map(re.compile(r"step (\d+) loss (\S+)").match, process.stdout)):
                losses[int(match[1])] = float(match[2])
                if len(losses) == kill_at:
                    time.sleep(draw.uniform(0, 0.02))  # Into a step, a copy or a write.
                    workers = psutil.Process(process.pid).children() if ranks > 1 else []
                    for victim in [*workers, process][: None if how == signal.SIGKILL else 1]:
                        victim.send_signal(how)
        return losses

    unbroken = run("unbroken", "--export", "trained")
    run("killed", "--steps", "35", "--save-every", "1", kill_at=draw.randint(4, 9))
    resumed = run("killed")
    assert 1 < min(resumed) < 40
    assert resumed == {step: unbroken[step] for step in resumed}
    assert Folder(tmp_path / "killed").latest.read_bytes() == Folder(tmp_path / "unbroken").latest.read_bytes()
    # The updates are rounded differently, which now and then moves a weight to its other 16-bit neighbour.
    assert list(unbroken.values()) == pytest.approx(under_autocast(tmp_path / "model", 20 * list(range(9))), abs=2e-3)
    saved, exported = Checkpoint.read(tmp_path / "unbroken"), GPT2LMHeadModel.from_pretrained(tmp_path / "trained")
    assert all((x.detach().numpy() == saved.weights[name]).all() for name, x in exported.named_parameters())
    assert unbroken[40] < unbroken[1] - 0.05

    sharded = run("sharded", "--steps", "35", "--save-every", "99", kill_at=6, how=signal.SIGTERM, ranks=2)
    alone = run("sharded")
    assert max(sharded) + 1 == min(alone) < 35  # One rank's SIGTERM made both save, and lost no step.
    assert sharded | alone == pytest.approx({step: unbroken[step] for step in sharded | alone}, abs=0.003)

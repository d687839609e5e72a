"""Scripts that were written for apex, run unedited through the launcher."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mpcore.torch.apex.__main__ import main

ROOT = Path(__file__).parents[3]
SCRIPTS = ROOT / "examples" / "apex"


def launch(commands, ranks=1):
    """The output of each rank."""
    listed = json.dumps([list(map(str, command)) for command in commands])
    loopback = "lo" if sys.platform == "linux" else "lo0"
    shared = os.environ | {"WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.on_torch.apex.through_launcher", listed]
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=shared | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True)
        for rank in range(ranks)
    ]
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * ranks
    return outputs


def test_accumulation_and_the_gan_learn_as_in_fp32():
    names, levels = ("accumulate.py", "gan.py"), ("O0", "O1", "O2")
    (output,) = launch([[SCRIPTS / name, "--opt-level", level] for name in names for level in levels])
    fp32, *mixed = map(float, re.findall(r"^loss (\S+)", output, re.MULTILINE))
    assert mixed == pytest.approx([fp32] * 2, abs=0.01)
    assert fp32 < 0.5
    assert [float(x) < 0.4 for x in re.findall(r"distance (\S+)", output)] == [True] * 3


def test_two_ranks_stay_equal_through_a_hand_made_all_reduce_and_a_resume(tmp_path):
    resumes = [
        [SCRIPTS / "resume_ddp.py", tmp_path / f"{name}{level}.pt", "--steps", steps, "--opt-level", level]
        for level in ("O2", "O1")
        for name, steps in [("unbroken", 12), ("broken", 6), ("broken", 12)]
    ]
    commands = [[SCRIPTS / "all_reduce.py"], *resumes, ["-m", "tests.on_torch.apex.on_two_ranks"]]
    outputs = launch([[*c, "--init-method", f"file://{tmp_path}/{k}"] for k, c in enumerate(commands)], ranks=2)
    first, second = (re.findall(r"(?:skipped \d+ scale \S+|from step \d+,) masters \w+", each) for each in outputs)
    assert first == second
    assert 0 < int(first[0].split()[1]) < 10
    assert float(re.search(r"rank 0: loss (\S+)", outputs[0])[1]) < 0.1
    for unbroken, stopped, resumed in (first[1:4], first[4:]):
        assert resumed == unbroken.replace("step 0", "step 6") != stopped.replace("step 0", "step 6")


def test_the_launcher_runs_a_script_as_python_would(tmp_path):
    (tmp_path / "beside.py").write_text("")
    (tmp_path / "script.py").write_text(
        "import multiprocessing, sys, beside, apex_C\n"
        "if __name__ == '__main__':\n"
        "    child = multiprocessing.get_context('spawn').Process(target=apex_C.unflatten, args=(None, []))\n"
        "    child.start(), child.join()\n"
        "    print(sys.argv[1:], child.exitcode)\n"
        "    sys.exit(3)\n"
    )
    command = [sys.executable, "-m", "mpcore.torch.apex", "--local-rank=0", tmp_path / "script.py", "--help", "a b"]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    assert (result.stdout, result.returncode) == ("['--local-rank=0', '--help', 'a b'] 0\n", 3)


@pytest.mark.parametrize(("arguments", "message"), [([], "usage"), (["-m"], "usage"), (["absent.py"], "'absent.py'")])
def test_the_launcher_says_what_is_missing(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err

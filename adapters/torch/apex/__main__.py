"""usage: python -m mpcore.torch.apex (SCRIPT | -m MODULE) [ARGS]

Run a script that was written for NVIDIA's apex, with mpcore in apex's place.
"""

import os
import runpy
import sys
from itertools import takewhile

from mpcore._errors import show_path
from mpcore.torch.apex._install import NAMES, install

# A script's globals live until the interpreter ends. Freed earlier, a DDP model can deadlock with Gloo's threads.
_namespaces: list[object] = []


def main(arguments: list[str]) -> int:
    # torch.distributed.launch puts the rank ahead of all other arguments. It is meant for the script.
    rank = list(takewhile(lambda x: x.startswith(("--local-rank=", "--local_rank=")), arguments))
    arguments = arguments[len(rank) :]
    is_module = arguments[:1] == ["-m"]
    target, *rest = arguments[is_module:] or ["-"]
    if target.startswith("-"):
        asked = target in ("-h", "--help")
        print(__doc__, end="", file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    if not is_module and not os.path.exists(target):
        print(f"mpcore.torch.apex: there is no script {show_path(target)}.", file=sys.stderr)
        return 2

    sys.argv = [target, *rank, *rest]
    if not is_module and not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
    install()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [NAMES, os.environ.get("PYTHONPATH")]))
    if is_module:
        _namespaces.append(runpy.run_module(target, run_name="__main__", alter_sys=True))
    else:
        _namespaces.append(runpy.run_path(os.path.abspath(target), run_name="__main__"))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

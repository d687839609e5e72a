"""Sends each command line, given in JSON, through the launcher. One process serves all, since torch loads slowly."""

import json
import sys

from mpcore.torch.apex.__main__ import main

if __name__ == "__main__":
    for arguments in json.loads(sys.argv[1]):
        assert main(arguments) == 0

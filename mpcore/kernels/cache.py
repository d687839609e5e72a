"""Generated kernels as modules on disk, which is what the compilers' own caches need."""

import atexit
import hashlib
import os
import shutil
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path
from types import ModuleType

_LOCK = threading.Lock()


def load(source: str, support: ModuleType) -> ModuleType:
    """Import `source`, which calls into `support`. The same text gets the same file in every process."""
    digest = hashlib.sha256(source.encode() + _text(support)).hexdigest()[:24]
    name = f"mpcore_kernel_{digest}"
    with _LOCK:
        if name not in sys.modules:
            try:
                path = _place(source, _folder() / f"{name}.py")
            except (OSError, RuntimeError):  # No home, or a read-only one: compile for this process alone.
                path = _place(source, _scratch_folder() / f"{name}.py")
            module = ModuleType(name)
            module.__file__ = str(path)
            sys.modules[name] = module  # Numba's cache finds its functions' globals by this name.
            try:
                exec(compile(source, path, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


@cache
def _text(module: ModuleType) -> bytes:
    """The module's source, and that of the others whose code ends up in kernels."""
    path = Path(str(module.__file__))
    others = path.with_name("lanes.py"), path.parents[1] / "_rounding.py", path.parents[1] / "_encodings.py"
    return b"".join(file.read_bytes() for file in (path, *others))


def _folder() -> Path:
    if chosen := os.environ.get("MPCORE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mpcore"


@cache
def _scratch_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="mpcore-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _place(source: str, path: Path) -> Path:
    # Rewriting an intact file would change its time stamp, and Numba would compile it again.
    if not path.is_file() or path.read_bytes() != source.encode():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(source.encode())
        os.replace(file.name, path)
    return path

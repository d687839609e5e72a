"""Taking the import names `apex`, `amp_C` and `apex_C`."""

import importlib
import sys
from importlib.abc import MetaPathFinder
from pathlib import Path
from typing import Any

from mpcore._errors import ConfigError
from mpcore.torch.apex._errors import NotImported, explain

NAMES = str(Path(__file__).with_name("_names"))

# Each of our modules, with the submodules over which apex spread the same names.
_MODULES = {
    "amp": ("_amp_state", "amp", "frontend", "handle", "scaler"),
    "fp16_utils": ("fp16_optimizer", "fp16util", "loss_scaler"),
    "multi_tensor_apply": ("multi_tensor_apply",),
    "normalization": ("fused_layer_norm",),
    "optimizers": tuple(
        f"fused_{name}" for name in ("adagrad", "adam", "lamb", "mixed_precision_lamb", "novograd", "sgd")
    ),
    "parallel": ("LARC", "distributed", "optimized_sync_batchnorm", "sync_batchnorm"),
}


def install() -> None:
    """Make `import apex`, `amp_C` and `apex_C` give this layer, here and in children that multiprocessing starts.

    Call it before anything imports those names. It raises `ConfigError` if another apex is already imported.
    """
    package = sys.modules["mpcore.torch.apex"]
    modules = {"apex": package}
    modules |= {name: importlib.import_module(f"{package.__name__}._{name.lower()}") for name in ("amp_C", "apex_C")}
    for name, ours in modules.items():
        found = sys.modules.get(name)
        file = getattr(found, "__file__", None)
        if found is not ours and file and Path(file).resolve().parent != Path(NAMES).resolve():
            raise ConfigError(f"Another {name} is already imported, from {file}. Call install() before that import.")
    for name, submodules in _MODULES.items():
        modules[f"apex.{name}"] = module = getattr(package, name)
        module.__path__ = []
        for submodule in submodules:
            modules[f"apex.{name}.{submodule}"] = module
            vars(module).setdefault(submodule, module)
    sys.modules.update(modules)
    if not any(isinstance(finder, _Refuser) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Refuser())
    if NAMES not in sys.path:
        sys.path.insert(0, NAMES)


class _Refuser(MetaPathFinder):
    """All that exists under `apex` is in `sys.modules`, so a search is for something that does not."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> None:
        if fullname.startswith("apex."):
            raise NotImported(explain(_whole(fullname)), name=fullname)


def _whole(name: str) -> str:
    """The module that the import statement asks for. Python looks for its parents first, and we end it there."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
        wanted = frame.f_locals.get("name")
        name = wanted if isinstance(wanted, str) and wanted.startswith(f"{name}.") else name
        frame = frame.f_back
    return name

"""Mixed-precision training with any optimizer, a fused step and exact resume.

This is the core, which imports no framework. The adapters are its subpackages, such as `mpcore.torch`.
"""

from mpcore import rules
from mpcore._errors import CheckpointError, ConfigError, Error, StalledError
from mpcore._loss_scale import LossScale
from mpcore._policy import Policy
from mpcore.checkpoint.folder import Folder
from mpcore.checkpoint.view import Checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "ConfigError",
    "Error",
    "Folder",
    "LossScale",
    "Policy",
    "StalledError",
    "rules",
]

"""What reading a config gives: a policy, and an account of what it leaves out or changes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mpcore._errors import ConfigError
from mpcore._policy import Policy
from mpcore.config.section import Section, as_number

PASS_PRECISION = "Say which you want: precision= for Policy.load, or --precision for `mpcore config`."


@dataclass
class Notes:
    ignored: dict[str, str] = field(default_factory=dict)  # Keys about precision that have no effect, and why.
    differs: list[str] = field(default_factory=list)  # Where mpcore will not behave as the file's own tool does.
    unrelated: list[str] = field(default_factory=list)  # Keys about other things than precision.
    clip_norm: float | None = None  # It belongs to `wrap`, and not to a policy.

    def ignore(self, section: Section, keys: Iterable[str], reason: str) -> None:
        self.ignored |= {section.name(key): reason for key in keys if section.raw(key) is not None}

    def ignore_rest(self, section: Section, reason: str) -> None:
        self.ignored |= {name: reason for name in section.unread() if name not in self.ignored}

    def read_clipping(self, section: Section) -> None:
        if "gradient_clipping" not in section:
            return
        if 0 < (limit := as_number(section.word("gradient_clipping"))) < float("inf"):
            self.clip_norm = limit
            reason = f"A policy does not clip: pass clip_norm={limit} to wrap."
        else:
            reason = "It sets no limit. To clip, pass clip_norm to wrap."
        self.ignored[section.name("gradient_clipping")] = reason


@dataclass(frozen=True)
class Reading:
    dialect: str  # "mpcore", "deepspeed" or "accelerate".
    policy: Policy
    notes: Notes


def agree(key: str, stated: str, asked: str | None) -> str:
    """The precision that the file states. The caller's only fills in what a file leaves open."""
    if asked not in (None, stated):
        raise ConfigError(
            f"{key} chooses {stated}, but {asked} was asked for. Ask for no precision, or change the file."
        )
    return stated

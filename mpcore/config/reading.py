"""What reading a config gives: a policy, and an account of what it leaves out or changes."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from mpcore._errors import ConfigError
from mpcore._policy import Policy
from mpcore.config.section import Section

PASS_PRECISION = "Say which you want: precision= for Policy.load, or --precision for `mpcore config`."


@dataclass
class Notes:
    ignored: dict[str, str] = field(default_factory=dict)  # Keys about precision that have no effect, and why.
    differs: list[str] = field(default_factory=list)  # Where mpcore will not behave as the file's own tool does.
    unrelated: list[str] = field(default_factory=list)  # Keys about other things than precision.

    def ignore(self, section: Section, keys: Iterable[str], reason: str) -> None:
        self.ignored |= {section.name(key): reason for key in keys if section.raw(key) is not None}

    def ignore_rest(self, section: Section, reason: str) -> None:
        self.ignored |= {name: reason for name in section.unread() if name not in self.ignored}

    def clipping(self, policy: Policy, *sections: Section) -> Policy:
        """`policy` with the first limit that a section's `gradient_clipping` sets."""
        if not any("gradient_clipping" in section for section in sections):
            self.differs.append(
                "gradient_clipping is not set, so nothing is clipped. DeepSpeed's default is 1.0 since 0.19.3, and "
                "was 0, which is off. To match the newer one, pass clip_norm=1.0 to wrap."
            )
        for section in sections:
            policy = self._clipped(section, policy)
        return policy

    def _clipped(self, section: Section, policy: Policy) -> Policy:
        if "gradient_clipping" not in section or section.is_off("gradient_clipping"):
            return policy
        if section.word("gradient_clipping") == "auto":
            self.ignored[section.name("gradient_clipping")] = "'auto' leaves it to the trainer, or to wrap's clip_norm."
            return policy
        limit = section.number("gradient_clipping", 0, "a number, 0 for no clipping, or 'auto'", lambda x: x == x)
        return replace(policy, clip_norm=limit) if limit > 0 and not policy.clip_norm else policy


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

"""DeepSpeed's configs, of any release, and GPT-NeoX's, which embed them. Defaults are those of release 0.20."""

from mpcore._errors import ConfigError
from mpcore._loss_scale import SMALLEST, LossScale
from mpcore._policy import Policy
from mpcore.config.reading import PASS_PRECISION, Notes, agree
from mpcore.config.section import Section, as_number, suggestion

_DYNAMIC_KEYS = ("initial_scale_power", "loss_scale_window", "hysteresis", "consecutive_hysteresis", "min_loss_scale")
_SUMMING_KEYS = ("data_types", "communication_data_type", "fp32_allreduce")
_SECTIONS = ("fp16", "bf16", "bfloat16", "amp", "torch_autocast")
_APEX_MASTERS = {"o1": "param", "o2": "copy", "o3": "stochastic"}


def recognises(root: Section) -> bool:
    keys = "zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"
    return root.has_any(*keys) or any(isinstance(root.raw(key), dict) for key in _SECTIONS)


def read(root: Section, asked: str | None, notes: Notes, *launcher: Section, fallback: str | None = None) -> Policy:
    """`fallback` settles an "auto" without contradicting what the file does decide. A `launcher` may set the clip."""
    if "bf16" in root and "bfloat16" in root:
        raise ConfigError("bfloat16 is an old spelling of bf16, and both sections are there. Keep one.")
    if "enabled" in root:
        raise ConfigError("enabled stands outside any section. Indent it under fp16 or bf16.")
    notes.ignore(root, ("loss_scale", *_DYNAMIC_KEYS), "It belongs in the fp16 section.")
    sections = {"fp16": root.section("fp16"), "bf16": root.section("bfloat16" if "bfloat16" in root else "bf16")}
    amp, autocast = root.section("amp"), root.section("torch_autocast")
    switches = {dtype: _switch(section) for dtype, section in sections.items()}
    if "on" not in switches.values() and _switch(amp) == "on":
        policy = _apex(amp, asked, notes)
    elif "on" not in switches.values() and _switch(autocast) == "on":
        policy = _autocast(autocast, asked, notes)
    else:
        claims = _claims(root, sections, switches)
        dtype = _claimed(claims, asked, notes) if claims else _unclaimed(sections, asked, fallback)
        policy = Policy(dtype) if dtype == "fp32" else _half(root, sections[dtype], dtype, notes)
    for section in (*sections.values(), amp, autocast):
        lacks = "" if "enabled" in section else " It has no key 'enabled'."
        notes.ignore_rest(section, f"Its section is not in force.{lacks}")
    notes.ignore(root, _SUMMING_KEYS, "mpcore sums micro-batches in fp32, and leaves communication to the framework.")
    policy = notes.clipping(policy, root, *launcher)
    notes.unrelated += root.unread()
    return policy


def _switch(section: Section) -> str:
    if "enabled" not in section:
        return "absent"
    if section.word("enabled") == "auto":
        return "auto"
    return "on" if section.flag("enabled", "true, false or 'auto'") else "off"


def _claims(root: Section, sections: dict[str, Section], switches: dict[str, str]) -> dict[str, str]:
    """Each key that chooses a precision, with its choice."""
    claims = {sections[dtype].name("enabled"): dtype for dtype, switch in switches.items() if switch == "on"}
    if len(claims) > 1:
        raise ConfigError(f"{' and '.join(claims)} are both true. Switch one off.")
    if switches["fp16"] == "on" and "type" in sections["fp16"]:  # GPT-NeoX's two ways to name a precision.
        claims["fp16.type"] = sections["fp16"].precision("type")
    if "precision" in root and not root.is_off("precision"):
        claims["precision"] = root.precision("precision")
    return claims


def _claimed(claims: dict[str, str], asked: str | None, notes: Notes) -> str:
    if len(set(claims.values())) == 1:
        return agree(*next(iter(claims.items())), asked)
    conflict = ", but ".join(f"{key} says {dtype}" for key, dtype in claims.items())
    if asked is None or asked not in claims.values():
        raise ConfigError(f"the file is in conflict with itself: {conflict}. {PASS_PRECISION}")
    notes.ignored |= {
        key: f"In a conflict, {asked} was asked for: {conflict}." for key in claims if claims[key] != asked
    }
    return asked


def _unclaimed(sections: dict[str, Section], asked: str | None, fallback: str | None) -> str:
    if asked in sections and _switch(section := sections[asked]) == "off":
        raise ConfigError(f"{section.name('enabled')} is false, but {asked} was asked for. Set it to true or 'auto'.")
    undecided = [section.name("enabled") for section in sections.values() if _switch(section) == "auto"]
    if undecided and not (asked or fallback):
        raise ConfigError(f"'auto' in {' and '.join(undecided)} leaves the precision undecided. {PASS_PRECISION}")
    return asked or fallback or "fp32"


def _half(root: Section, section: Section, dtype: str, notes: Notes) -> Policy:
    master = "copy"
    if section.flag(key := f"{dtype}_master_weights_and_grads"):
        master = _masterless(section.name(key), notes)
    if section.flag("bf16_optimizer_states"):
        notes.ignored[section.name("bf16_optimizer_states")] = "mpcore keeps optimizer state in fp32."
    notes.ignore(section, ["auto_cast"], "The adapter decides how inputs are cast.")
    if dtype == "bf16":
        notes.ignore_rest(section, "bf16 has no loss scale, and every step is checked for overflow.")
        return Policy(dtype, master=master)
    if section.word("loss_scale") == "dynamic" or as_number(section.word("loss_scale", "0")) == 0:
        scale: LossScale | float = _dynamic(root, section, notes)
    else:
        scale = section.scale("loss_scale", 1, "0 for a dynamic scale, or a number from 2**-126 to 2**127")
        notes.ignore(section, _DYNAMIC_KEYS, "The scale is static.")
    for name in section.unread():
        notes.ignored[name] = (
            f"It is no setting of DeepSpeed's scaler.{suggestion(name, ('enabled', 'loss_scale', *_DYNAMIC_KEYS))}"
        )
    return Policy(dtype, master=master, loss_scale=scale)


def _dynamic(root: Section, section: Section, notes: Notes) -> LossScale:
    start = 2.0 ** section.number("initial_scale_power", 16, "a number from -126 to 127", lambda x: -126 <= x <= 127)
    floor = section.number(
        "min_loss_scale", 1, f"a number from 0 to the first scale, {start:g}", lambda x: 0 <= x <= start
    )
    scale = LossScale.like(
        "deepspeed",
        init_scale=start,
        growth_interval=section.count("loss_scale_window", 1000),
        hysteresis=section.count("hysteresis", 2),
        consecutive=section.flag("consecutive_hysteresis"),
        min_scale=min(max(floor, SMALLEST), start),
    )
    notes.differs.append(
        f"The scale first grows after {scale.growth_interval} clean steps. Recent DeepSpeed waits one step more."
    )
    if floor < SMALLEST:
        notes.differs.append("The floor is 2**-126, so that the scale never reaches 0.")
    if not _uses_zero(root):
        if scale.hysteresis > 1:
            notes.differs.append("Hysteresis applies. Without ZeRO, older DeepSpeed ignores it.")
        return scale
    notes.differs.append(
        f"At its floor the scale stays, until {scale.max_skips} skips in a row stall the run. ZeRO raises at once."
    )
    if not section.has_any(*_DYNAMIC_KEYS):
        notes.differs.append(
            "These are today's defaults. Before 0.17.1, ZeRO started such a section at 2**32, with no hysteresis."
        )
    return scale


def _uses_zero(root: Section) -> bool:
    if isinstance(root.raw("zero_optimization"), dict):
        return root.section("zero_optimization").word("stage", "0") != "0"
    return root.word("zero_optimization") == "true"  # The first releases had a flag here.


def _apex(amp: Section, asked: str | None, notes: Notes) -> Policy:
    """The `amp` section holds the arguments of apex's `initialize`."""
    level = amp.word("opt_level", "o1")
    if level == "o0":
        return Policy(agree("amp.opt_level", "fp32", asked))
    if level not in _APEX_MASTERS:
        raise amp.wrong("opt_level", "'O0', 'O1', 'O2' or 'O3'")
    master = _masterless("amp.opt_level", notes) if level == "o3" else _APEX_MASTERS[level]
    scale: LossScale | float
    if amp.word("loss_scale", "1" if level == "o3" else "dynamic") == "dynamic":
        floor, ceiling = amp.scale("min_loss_scale", SMALLEST), amp.scale("max_loss_scale", 2.0**24)
        scale = LossScale.like("apex", min_scale=floor, max_scale=ceiling)
    else:
        scale = amp.scale("loss_scale", 1)
    notes.ignore_rest(amp, "A policy has no such setting.")
    return Policy(agree("amp.enabled", "fp16", asked), master=master, loss_scale=scale)


def _autocast(section: Section, asked: str | None, notes: Notes) -> Policy:
    dtype = agree("torch_autocast.dtype", section.precision("dtype"), asked) if "dtype" in section else asked or "fp16"
    notes.ignore_rest(section, "A policy has no such setting.")
    return Policy(dtype, master="param", loss_scale=LossScale.like("torch") if dtype == "fp16" else "auto")


def _masterless(key: str, notes: Notes) -> str:
    notes.differs.append(
        f"{key} asks for no fp32 masters, so master is 'stochastic': updates round at random, not to nearest."
    )
    return "stochastic"

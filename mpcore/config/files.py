"""Loading a policy from a file of any dialect, and saving one in our own."""

import os

from mpcore._dtypes import precision_name
from mpcore._errors import ConfigError, listing, show, show_path, warn
from mpcore._policy import Policy
from mpcore.checkpoint.atomic import replacing
from mpcore.config import accelerate, deepspeed, native, unsupported
from mpcore.config.reading import Notes, Reading
from mpcore.config.section import Section
from mpcore.config.syntax import document

_MAX_WARNED = 20


def read(path: str | os.PathLike[str], precision: object = None) -> Reading:
    asked, notes = None if precision is None else precision_name(precision), Notes()
    with document.about(path, "load") as file:
        found = document.read(file)
        unsupported.refuse_fairseq_and_megatron(found)
        root = Section(found)
        if "dtype" not in root and accelerate.recognises(root):
            return Reading("accelerate", accelerate.read(root, asked, notes, file.parent), notes)
        if "dtype" not in root and deepspeed.recognises(root):
            return Reading("deepspeed", deepspeed.read(root, asked, notes), notes)
        if native.recognises(root):
            return Reading("mpcore", native.read(root, asked), notes)
        raise ConfigError(
            "expected a policy, with a key such as dtype = 'fp16', or a DeepSpeed or accelerate config; "
            f"found {f'the keys {listing(found)}' if found else 'an empty file'}."
        )


def load(path: str | os.PathLike[str], precision: object) -> Policy:
    reading = read(path, precision)
    lines = reading.notes.differs + [f"{show(key)} is ignored. {why}" for key, why in reading.notes.ignored.items()]
    if len(lines) > _MAX_WARNED:
        lines[_MAX_WARNED:] = [f"`mpcore config` shows {len(lines) - _MAX_WARNED} more."]
    if lines:
        warn("\n- ".join([f"{show_path(path)} was read as a config of {reading.dialect}, with these notes:", *lines]))
    return reading.policy


def save(path: str | os.PathLike[str], policy: Policy) -> None:
    with document.about(path, "save") as file:
        data = document.spell(native.to_document(policy), file.suffix)
        if native.read(Section(document.parse(document.decode(data), file.suffix)), None) != policy:
            raise ConfigError(f"keep_fp32: {show(policy.keep_fp32)} would not load as it is. Save it as JSON.")
        with replacing(file) as output:
            output.write(data)

"""What a config may not exceed. Real ones have a few kilobytes, a few hundred values and five levels."""

from mpcore._errors import ConfigError

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 32


def check(*, depth: int = 0, values: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(f"expected a config of at most {MAX_DEPTH} levels, found one that is nested deeper.")
    if values > MAX_VALUES:
        raise ConfigError(f"expected a config of at most {MAX_VALUES:,} values, with aliases expanded; found more.")

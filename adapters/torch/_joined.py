"""The groups and the state of several optimizers, as if they were those of one."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from mpcore._errors import ConfigError
from mpcore.torch._step.inner import InnerOptimizer


class CombinedGroups(list[dict[str, Any]]):
    """The groups of several optimizers. Each group may be edited, but an edit of this list would be lost."""

    def _refuse(self, *_: Any) -> Any:
        raise ConfigError("Use add_param_group, or edit the `param_groups` of one of the optimizers that were wrapped.")

    append = extend = insert = remove = pop = clear = __setitem__ = __delitem__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class CombinedState(ChainMap[Any, Any]):
    """The state of several optimizers as one mapping. A parameter's entry goes to its own optimizer."""

    def __init__(self, parts: Sequence[InnerOptimizer]) -> None:
        super().__init__(*(part.optimizer.state for part in parts))
        self._parts = parts

    def _owner(self, key: Any) -> Any:
        holders = (state for state in self.maps if key in state)
        owners = (part.optimizer.state for part in self._parts if any(p is key for p in part.listed()))
        return next(holders, None) or next(owners, self.maps[0])

    def __getitem__(self, key: Any) -> Any:
        return self._owner(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._owner(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._owner(key)[key]

    def pop(self, key: Any, *default: Any) -> Any:
        return self._owner(key).pop(key, *default)

    def clear(self) -> None:
        for state in self.maps:
            state.clear()

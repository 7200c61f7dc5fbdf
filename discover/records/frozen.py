"""Collections that refuse changes, so that a record is frozen all the way down.

They are lists and dicts, rather than tuples, so that a record compares equal to its own JSON and
`[*spec.argv]` or `spec.env | more` work as one would expect.
"""

from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


def _refuse(self: object, *args: object, **options: object) -> NoReturn:
    raise TypeError("a record cannot be changed; copy it with list() or dict() first")


class FrozenList(list[T]):
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:  # by default, pickle and copy would append
        return FrozenList, (list(self),)


class FrozenDict(dict[str, T]):
    pop = popitem = clear = update = setdefault = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def freeze(value: object) -> object:
    if isinstance(value, list):
        return FrozenList(value)
    return FrozenDict(value) if isinstance(value, dict) else value

"""Records without pydantic, under the names that `validated` has.

They validate nothing, so they suit only a process that builds every record itself. They are not
dataclasses, which take a millisecond each to define.
"""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

from discover.records.frozen import freeze
from discover.records.values import Version

Items = list
Variables = dict[str, str]
_Serializer = Callable[[Any, Any], object]


class Field(NamedTuple):
    default: object = None
    exclude: bool = False  # from JSON
    repr: bool = True


def field_serializer(name: str) -> Callable[[_Serializer], _Serializer]:
    """`model_dump` finds such a method by its name, which has to be `_serialize_` and `name`."""
    return lambda method: method


class Record:
    _defaults: ClassVar[dict[str, object]]
    _shown: ClassVar[list[str]]

    def __init_subclass__(cls) -> None:
        declared = {name: getattr(cls, name, None) for name in cls.__annotations__}
        fields = {name: v if isinstance(v, Field) else Field(v) for name, v in declared.items()}
        cls._defaults = {name: field.default for name, field in fields.items()}
        cls._shown = [name for name, field in fields.items() if not field.exclude]

    def __init__(self, **values: object) -> None:
        vars(self).update(self._defaults, **{name: freeze(v) for name, v in values.items()})

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise TypeError("a record cannot be changed")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def replace(self, **changes: object) -> Self:
        return type(self)(**vars(self) | changes)

    def model_dump(self, *, mode: str) -> dict[str, object]:
        assert mode == "json"
        return {name: _for_json(self._serialized(name)) for name in self._shown}

    def model_dump_json(self, *, indent: int | None, ensure_ascii: bool) -> str:
        separators = (",", ": " if indent else ":")
        data = self.model_dump(mode="json")
        return json.dumps(data, indent=indent, separators=separators, ensure_ascii=ensure_ascii)

    def _serialized(self, name: str) -> object:
        serialize = getattr(self, f"_serialize_{name}", None)
        return serialize(getattr(self, name)) if serialize else getattr(self, name)


def _for_json(value: object) -> object:
    match value:
        case Record():
            return value.model_dump(mode="json")
        case list():
            return list(map(_for_json, value))
        case Version():
            return str(value)
        case datetime():
            return value.isoformat().replace("+00:00", "Z")
    return value

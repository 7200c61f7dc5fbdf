"""Value types that pydantic can validate, defined without importing it."""

import math
import re
from typing import Annotated, Any, NamedTuple

from discover.records.errors import InputError


class Version(NamedTuple):
    """Orders like a tuple, as in `version >= (8, 0)`, and is written as `"8.9"`."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @classmethod
    def from_cuda(cls, number: int) -> "Version":
        """CUDA writes 12.9 as 12090."""
        return cls(number // 1000, number % 1000 // 10)

    @classmethod
    def parse(cls, value: object) -> "Version":
        text = ".".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        if not (match := re.fullmatch(r"(\d{1,4})\.(\d{1,4})", text)):
            raise ValueError("expected a version such as 8.9")
        return cls(int(match[1]), int(match[2]))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(
            cls.parse,
            json_schema_input_schema=core_schema.str_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(
                str, return_schema=core_schema.str_schema(), when_used="json"
            ),
        )


ComputeCapability = Version


class _Unsigned64:
    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return {**handler(source), "ge": 0, "lt": 1 << 64}


Size = Annotated[int, _Unsigned64()]


def check_seconds(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"the {name} must be a positive number of seconds, not {value!r}")

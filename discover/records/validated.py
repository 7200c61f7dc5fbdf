"""Records as pydantic models, which is what the API gives and takes."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict
from pydantic import Field as Field
from pydantic import field_serializer as field_serializer

from discover.records.frozen import FrozenDict, FrozenList, freeze

T = TypeVar("T")
Items = Annotated[list[T], AfterValidator(FrozenList)]
Variables = Annotated[dict[str, str], AfterValidator(FrozenDict)]


class Record(BaseModel):
    # A program uses few of the records, so each is compiled when it is first needed.
    model_config = ConfigDict(frozen=True, defer_build=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Pydantic does not validate an update, so its collections are frozen here."""
        frozen = {name: freeze(value) for name, value in (update or {}).items()}
        return super().model_copy(update=frozen, deep=deep)

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

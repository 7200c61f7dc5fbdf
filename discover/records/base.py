"""What every public record is: frozen all the way down, and so safe to share and to hash.

Each record is declared once, on one of two bases. Programs get pydantic models. A command builds
its records only to print them, and pydantic would be a third of its time, so it does without.
"""

from typing import TYPE_CHECKING

from discover import _deferred

if TYPE_CHECKING or _deferred.records_are_validated:
    from discover.records.validated import Field, Items, Record, Variables, field_serializer
else:
    from discover.records.plain import Field, Items, Record, Variables, field_serializer

__all__ = ["Field", "Items", "Record", "Variables", "field_serializer"]

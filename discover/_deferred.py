"""The imports that a scan puts off until its children are running.

Pydantic and psutil take about as long to import as a driver takes to start, so the two overlap.
Code that runs before the first child gets these names from here, as `_deferred.name`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import filelock as filelock
    import psutil as psutil

    from discover.gather import libraries as libraries
    from discover.interpret import report as report
    from discover.interpret.devices import memory as memory
    from discover.interpret.explain import capacity as capacity
    from discover.interpret.explain import steps as steps
    from discover.recordings import documents as documents
    from discover.records import holder as holder

_MODULES = {
    "libraries": "discover.gather.libraries",  # a cached scan never needs its ELF reader
    "documents": "discover.recordings.documents",  # nor a pasted log its pydantic
    "report": "discover.interpret.report",
    "memory": "discover.interpret.devices.memory",
    "capacity": "discover.interpret.explain.capacity",
    "steps": "discover.interpret.explain.steps",
    "holder": "discover.records.holder",
    "filelock": "filelock",  # nor a fit, while nobody holds a claim, its locks
    "psutil": "psutil",
}

# Read once, by `records.base`. A command turns it off before it imports any record.
records_are_validated = True

# Imported while a scan waits. A command adds what it will need to show the answer.
NEEDED_AFTERWARDS = [_MODULES["report"], _MODULES["psutil"]]


def prepare() -> None:
    for module in NEEDED_AFTERWARDS:
        import_module(module)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(name)
        return import_module(_MODULES[name])

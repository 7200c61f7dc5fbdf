"""The imports that are put off, since they are most of a command's own time.

Some wait until a scan's children are running, and so overlap with the driver's start. Others are
never made if the answer is cached. Code gets these names from here, as `_deferred.name`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import filelock as filelock
    import psutil as psutil

    from discover.gather import children as children
    from discover.gather import libraries as libraries
    from discover.gather import unified as unified
    from discover.interpret import report as report
    from discover.interpret.devices import memory as memory
    from discover.interpret.explain import capacity as capacity
    from discover.interpret.explain import steps as steps
    from discover.recordings import documents as documents
    from discover.records import holder as holder
    from discover.serving import launch as launch

_MODULES = {
    # Not needed before the first child has started.
    "report": "discover.interpret.report",
    "memory": "discover.interpret.devices.memory",
    "capacity": "discover.interpret.explain.capacity",
    "steps": "discover.interpret.explain.steps",
    "holder": "discover.records.holder",
    "psutil": "psutil",
    # Not needed by a cached scan.
    "children": "discover.gather.children",
    "libraries": "discover.gather.libraries",
    "unified": "discover.gather.unified",
    # Needed only for a recording's file, for a claim, and for a server.
    "documents": "discover.recordings.documents",
    "filelock": "filelock",
    "launch": "discover.serving.launch",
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

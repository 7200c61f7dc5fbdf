"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import copy
import subprocess
import sys

import pytest

from discover.backends import BACKENDS
from discover.interpret.report import interpret
from discover.recordings.documents import parse_recording
from tests.helpers import FIXTURES
from tests.simulated.parts import ROOT

AT_THE_FIRST_CHILD = """
import anyio, sys
from discover.cli.main import main

async def open_process(*args, really=anyio.open_process, **options):
    print({"pydantic", "psutil", "rich"} & sys.modules.keys())
    return await really(*args, **options)

anyio.open_process = open_process
main()
"""


def test_the_slow_imports_wait_for_the_first_child(simulate, bundle):
    simulate("single")
    argv = [sys.executable, "-c", AT_THE_FIRST_CHILD, "--lib-dir", bundle]
    assert subprocess.check_output(argv, text=True).splitlines()[0] == "set()"


def test_a_cached_scan_imports_nothing_that_starts_a_process(simulate, bundle):
    simulate("single")
    argv = [sys.executable, "-X", "importtime", "-m", "discover", "--lib-dir", bundle]
    cold, cached = (subprocess.run(argv, capture_output=True, text=True).stderr for _ in range(2))
    for module in ("discover.process.child", "elftools"):
        assert (module in cold, module in cached) == (True, False)


def test_only_backends_name_a_gpu_backend():
    names = {backend.name for backend in BACKENDS if backend.is_gpu}
    naming = {
        path.name
        for path in (ROOT / "discover").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in names and path.parent.name != "backends"
    }
    # The probe runs in a child that cannot import them, and Ray has its own names for masks.
    assert naming == {"native_probe.py", "cluster.py"}


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("recordings/*")), ids=lambda path: path.stem)
def test_interpreting_leaves_a_recording_as_it_was(path):
    recording = parse_recording(path.read_text())
    before = copy.deepcopy(recording)
    interpret(recording)
    assert recording == before

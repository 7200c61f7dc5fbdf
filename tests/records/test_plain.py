"""A command builds its records without pydantic, and has to print just what the API's would."""

import json
import os
import subprocess
import sys

import pytest

import discover
from tests.helpers import FIXTURES, cli

SAVED = sorted([*FIXTURES.glob("recordings/*"), *FIXTURES.glob("logs/cuda-*")])
AT_THE_END = """
import os, sys
from discover.cli.main import main

def leave(status, really=os._exit):
    print(status, [name for name in sys.modules if name.startswith("pydantic")], flush=True)
    really(0)

os._exit = leave
main()
"""
WITH_A_SECRET = """
from discover import _deferred
_deferred.records_are_validated = False
import anyio, discover, sys

async def fit():
    async with discover.Supervisor(lib_dirs=sys.argv[1], env={"TOKEN": "hush"}) as gpus:
        return await gpus.report(), await gpus.fit(sys.argv[2])

report, plan = anyio.run(fit)
assert plan.launch.env["TOKEN"] == "hush"
for record in (report, plan):
    print(record.model_dump_json(indent=None, ensure_ascii=True), repr(record))
"""


def as_pydantic_writes(kind, text, indent=2):
    return kind.model_validate_json(text).model_dump_json(indent=indent, ensure_ascii=True)


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.name)
def test_a_replay_prints_the_apis_json(path):
    expected = discover.replay(path).model_dump_json(indent=2, ensure_ascii=True)
    assert cli("replay", path, "--json").stdout == f"{expected}\n"


def test_live_records_are_written_as_pydantic_would(simulate, bundle, llama_model):
    simulate("pair").hold(os.getpid(), 0, 100)
    commands = {
        discover.Report: [],
        discover.LaunchSpec: ["env", "CUDA0"],
        discover.Fit: ["fit", llama_model],
    }
    for kind, words in commands.items():
        text = cli(*words, "--lib-dir", bundle, "--json").stdout.rstrip()
        assert text == as_pydantic_writes(kind, text)
    sample = cli("watch", "--count", 1, "--json").stdout.splitlines()[0]
    assert sample == as_pydantic_writes(discover.Sample, sample, indent=None)
    (holder,) = json.loads(cli("ps", "--json").stdout)
    assert holder == discover.GpuProcess(**holder).model_dump()


def test_a_secret_is_left_out(simulate, bundle, llama_model):
    simulate("single")
    shown = subprocess.check_output([sys.executable, "-c", WITH_A_SECRET, bundle, llama_model])
    assert b"CUDA_VISIBLE_DEVICES" in shown
    assert b"hush" not in shown


def test_a_scan_and_a_fit_never_import_pydantic(simulate, bundle, llama_model):
    simulate("single")
    for words in ([], ["fit", llama_model]):
        argv = [sys.executable, "-c", AT_THE_END, *words, "--lib-dir", bundle]
        assert subprocess.check_output(argv, text=True).splitlines()[-1] == "0 []"

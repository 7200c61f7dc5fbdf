import json
import os
import re
import subprocess
import sys
import time
import urllib.request

import psutil

from tests.simulated.parts import ROOT

FIXTURES = ROOT / "fixtures"
MIB, GIB = 1 << 20, 1 << 30
COMMAND = [sys.executable, "-m", "discover"]
GOOD_LIST = 'echo "Available devices:"; echo "  SYCL0: Arc A750 (8096 MiB, 7700 MiB free)"'


def cli(*words, status=0, **options):
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    done = subprocess.run([*COMMAND, *map(str, words)], **options)
    assert "Traceback" not in str(done.stderr)
    assert done.returncode == status, done.stderr
    return done


def start_cli(*words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, words)], **pipes)


def examples(language, *, cluster):
    """The manual's code blocks. Those that need Ray run in cluster_scenario.py."""
    pages = "".join(
        page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    )
    blocks = re.findall(rf"^```{language}\n(.*?)^```", pages, re.S | re.M)
    return [block for block in blocks if ("cluster" in block) == cluster]


def names(report):
    return [device.name for device in report.devices]


def codes(items):
    return [item.code for item in items]


def rejections(report):
    return [(each.device.name, each.code) for each in report.rejected]


def steps_run(logs):
    return [record["message"].split(" took ")[0] for record in logs if " ms (" in record["message"]]


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)
    return result


def processes_of_this_test():
    """Wherever they have been re-parented to: they inherit this test's own TMPDIR."""
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("TMPDIR") == os.environ["TMPDIR"]
    ]


def fetch(url, body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, body and json.dumps(body).encode(), timeout=100) as response:
        return response.read().decode()

import json
import shutil
import subprocess
import sys

import pytest

from tests.simulated.parts import ROOT


def run(*argv, cwd):
    return subprocess.run(list(map(str, argv)), cwd=cwd, check=True, stdout=subprocess.PIPE).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_scans_outside_the_checkout(source, llvmpipe, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "discover", copy / "discover")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", copy, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "copy"]):
            run("git", *words, cwd=copy)
        requirement = f"git+file://{copy}"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run("venv/bin/pip", "install", "-q", requirement, cwd=tmp_path)

    output = run("venv/bin/llama-discover", "--llama-server", llvmpipe, "--json", cwd=tmp_path)
    report = json.loads(output)
    assert (report["devices"][0]["integrated"], report["problems"]) == (False, [])
    assert list(tmp_path.glob("venv/lib/*/site-packages/discover/py.typed"))

"""Time planning against `llama-fit-params`, and check plans against loads, on the simulated driver.

Both run the same real CUDA build on full-size hollow models. No figure here is from a real GPU.
"""

import argparse
import compileall
import ctypes
import itertools
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import discover
from tests.planning import loading
from tests.simulated import models, parts
from tests.simulated.machine import Machine

MIB = 1 << 20
DELAYS = {"start_ms": 250, "context_ms": 150, "nvml_ms": 30}
SERVER = parts.server_of("cuda12")
CONTEXT = 32768
# A model, and the GiB on each card.
WHOLE = [
    ("dense-8b", [24]),
    ("mixture-30b", [24]),
    ("dense-32b", [24, 16]),
    ("dense-70b", [24, 24, 16]),
    ("mixture-235b", [48, 32, 24, 24, 16, 16, 12, 8]),
]
OFFLOADED = [
    ("dense-8b", [8]),
    ("window-27b", [12]),
    ("dense-32b", [24]),
    ("dense-70b", [24, 12]),
    ("mixture-30b", [12]),
    ("mixture-120b", [24]),
    ("mixture-120b", [24, 16, 12]),
    ("mixture-235b", [24, 24, 16, 12]),
    ("mixture-235b", [24, 16, 16, 12, 12, 12, 8, 8]),
]
ROOMS = (1.5, 0.8, 0.5, 0.3)  # for a load: the cards' room, as a share of what it needs
TABLE_ROW = re.compile(r"\| +- (CUDA\d+|Host) .*= +(\d+) \+ +(\d+) \+ +\d+\)? ")


class Bench:
    def __init__(self, folder: Path, rounds: int) -> None:
        self.folder, self.rounds, self.serial = folder, rounds, itertools.count()
        self.driver = parts.build_driver(folder / "driver")
        ctypes.CDLL(str(self.driver / "libnvidia-ml.so.1"))
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        os.environ["LLAMA_DISCOVER_STATE"] = str(folder / "state")

    def model(self, name: str) -> Path:
        path = self.folder / f"{name}.gguf"
        shape = (models.FULL_SIZE | models.LOADABLE)[name]
        return path if path.exists() else models.write_hollow(path, shape)

    def use(self, sizes: list[int], **delays: int) -> Machine:
        card = {"major": 8, "minor": 9, "reserved_mib": 400}
        cards = [card | {"name": f"Card of {gib} GiB", "total_mib": gib << 10} for gib in sizes]
        folder = self.folder / f"m{next(self.serial)}"
        machine = Machine("single", folder, self.driver, cards=cards, **delays)
        os.environ.update(machine.env)
        return machine

    def forget_plans(self) -> None:
        shutil.rmtree(self.folder / "cache" / "llama-discover" / "plans", ignore_errors=True)

    def compare(self, name: str, sizes: list[int]) -> dict[str, float]:
        machine, model = self.use(sizes, **DELAYS), self.model(name)
        theirs = [SERVER.with_name("llama-fit-params"), "-m", model, "-c", CONTEXT, "-fitt", 512]
        # Their tool takes the host to be large enough, as `--paging` does.
        ours = [sys.executable, "-m", "discover", "fit", model, "--llama-server", SERVER]
        ours += ["--ctx-size", CONTEXT, "--offload", "--paging", "--json"]
        run(ours)  # caches the scan
        times = []
        for _ in range(self.rounds):  # in turn, so that a busy spell weighs on all
            self.forget_plans()
            their_seconds, their_flags = run(theirs)
            machine.state.starts = 0
            first_seconds, answer = run(ours)
            starts, machine.state.starts = machine.state.starts, 0
            times.append((their_seconds, first_seconds, run(ours)[0]))
        restarts = machine.state.starts
        bare, first, again = map(statistics.median, zip(*times, strict=True))
        placed = sum(d["weight_bytes"] + d["context_bytes"] for d in json.loads(answer)["devices"])
        share = placed / placed_by(model, shlex.split(their_flags))
        remembered, children = anyio.run(self.remembered, machine, model, sizes)
        print(
            f"| {name} | {'+'.join(map(str, sizes))} | {bare * 1000:.0f} | {first * 1000:.0f} "
            f"| {starts} | {again * 1000:.0f} | {remembered * 1000:.1f} | {share:.3f} |",
            flush=True,
        )
        return {
            "first": first / bare,
            "starts": starts,
            "again": again / bare,
            "restarts": restarts,
            "remembered": remembered,
            "children": children,
            "share": share,
        }

    async def remembered(
        self, machine: Machine, model: Path, sizes: list[int]
    ) -> tuple[float, int]:
        """The slowest of many questions, each timed by its median, and the children that ran."""
        options = {"ctx_size": CONTEXT, "paging": True}
        async with discover.Supervisor(llama_server=SERVER) as gpus:
            await gpus.fit(model, offload=True, **options)
            machine.state.starts, slowest = 0, 0.0
            for share, offload in itertools.product((0.9, 0.7, 0.4, 0.1, 0.01), (True, False)):
                times = []
                for repeat in range(5):
                    for card, gib in enumerate(sizes):
                        machine.leave_free(card, int(gib * 1024 * share) - repeat)
                    began = time.perf_counter()
                    await gpus.fit(model, offload=offload, **options)
                    times.append(time.perf_counter() - began)
                slowest = max(slowest, statistics.median(times))
        return slowest, machine.state.starts

    async def simulated_loads(self) -> list[tuple[int, int]]:
        pairs = []
        for name, sizes in itertools.product(models.LOADABLE, ([8], [8, 6, 4])):
            machine, model = self.use(sizes), self.model(name)
            for room in ROOMS:
                async with discover.Supervisor(llama_server=SERVER) as gpus:
                    needed = (model.stat().st_size >> 20) + 128
                    for card, gib in enumerate(sizes):
                        machine.leave_free(card, 950 + int(needed * room * gib / sum(sizes)))
                    fit = await gpus.fit(model, ctx_size=8192, offload=True)
                    taken = await loading.taken_by_reading(gpus, fit)
                    pairs += zip(loading.planned(fit), taken, strict=True)
        return pairs

    async def vulkan_loads(self, server: Path) -> list[tuple[int, int]]:
        pairs = []
        for name, room in itertools.product(models.LOADABLE, ROOMS):
            model = self.model(name)
            reserve = (2048 - 256) * MIB - int(model.stat().st_size * room)
            async with discover.Supervisor(llama_server=server) as gpus:
                fit = await gpus.fit(model, ctx_size=8192, offload=True, reserve_bytes=reserve)
            pairs += zip(loading.planned(fit), loading.taken_by_log(fit), strict=True)
        return pairs


def run(argv: list[object]) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run(
        list(map(str, argv)), capture_output=True, text=True, check=True, timeout=120
    )
    return time.perf_counter() - began, done.stdout


def placed_by(model: Path, flags: list[str]) -> int:
    """The weights and context that their flags put on the GPUs, by the first table of a dry run."""
    argv = [str(SERVER.with_name("llama-fit-params")), "-m", str(model), "--verbose", *flags]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, errors="replace") as tool:
        rows = filter(None, map(TABLE_ROW.search, tool.stderr))
        cards = list(itertools.takewhile(lambda row: row[1] != "Host", rows))
        tool.kill()
    return sum(int(row[2]) + int(row[3]) for row in cards) * MIB


def span(rows: list[dict[str, float]], key: str) -> str:
    values = [row[key] for row in rows]
    mean = statistics.geometric_mean(values)
    return f"{mean:.2f} ({min(values):.2f} to {max(values):.2f})"


def accuracy(pairs: list[tuple[int, int]]) -> str:
    errors = [(plan - load) / MIB for plan, load in pairs]
    close = sum(loading.is_close(*pair) for pair in pairs)
    return f"{close} of {len(pairs)} within; {min(errors):+.1f} to {max(errors):+.1f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-loads", action="store_true", help="leave out the real loads")
    args = parser.parse_args()
    compileall.compile_dir(Path(discover.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), args.rounds)
        print(
            "| Model | Cards, GiB | Theirs, ms | First, ms | Driver starts | Again, ms "
            "| Remembered, ms | Bytes ÷ theirs |\n" + "|---" * 8 + "|"
        )
        whole = [bench.compare(*case) for case in WHOLE]
        offloaded = [bench.compare(*case) for case in OFFLOADED]
        every = whole + offloaded
        restarts, children = (sum(row[key] for row in every) for key in ("restarts", "children"))
        most_starts = max(row["starts"] for row in whole)
        slowest = max(row["remembered"] for row in every)
        first_whole = f"{span(whole, 'first')}; driver starts: {most_starts}"
        again = f"{span(every, 'again')}; children: {restarts}"
        remembered = f"{slowest * 1000:.1f} ms at most; children: {children}"
        rows = [
            ("a first fit of a whole model ÷ theirs", first_whole, "≤ 1.4; one"),
            ("a first offload plan ÷ theirs", span(offloaded, "first"), "≤ 0.5"),
            ("the same question from a new process ÷ theirs", again, "≤ 0.15; no child"),
            ("of those, the offload plans", span(offloaded, "again"), ""),
            ("of those, the whole fits", span(whole, "again"), ""),
            ("a remembered model after free memory changed", remembered, "10 ms; no child"),
            ("bytes on the GPUs ÷ theirs", span(offloaded, "share"), "≥ 0.95"),
        ]
        if not args.no_loads:
            target = "never low; within 1% or 16 MiB"
            pairs = anyio.run(bench.simulated_loads)
            rows.append(("planned less loaded, simulated CUDA", accuracy(pairs), target))
            del os.environ["LD_PRELOAD"]
            drivers = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
            os.environ |= {"VK_DRIVER_FILES": str(drivers[-1]), "GGML_VK_VISIBLE_DEVICES": "0"}
            for build in ("vulkan", "current"):
                if (server := parts.server_of(build)).exists():
                    pairs = anyio.run(bench.vulkan_loads, server)
                    work = f"planned less loaded, llvmpipe, the {build} build"
                    rows.append((work, accuracy(pairs), target))
    print("\n| Work | Result: geometric mean (range) | Target |\n|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()

import json
import os
from contextlib import aclosing

import pytest

import discover
from discover.gather.options import ScanOptions
from discover.recordings.cache import CacheEntry
from discover.recordings.files import cache_folder
from discover.scanning import Scan
from discover.sources.sensors import Sensors
from tests.helpers import MIB, cli, start_cli, steps_run
from tests.simulated.machine import CRASH

pytestmark = pytest.mark.asyncio


def entries(tmp_path):
    return list(tmp_path.glob("cache/llama-discover/*"))


async def test_a_hit_starts_no_child_and_has_fresh_memory(simulate, bundle, tmp_path):
    machine = simulate("workstation")
    first = await discover.scan(lib_dirs=[bundle])
    machine.leave_free(3, 1234)
    machine.leave_free(1, 777)
    second = await discover.scan(lib_dirs=[bundle])
    assert (first.cached, second.cached, machine.state.starts) == (False, True, 3)
    assert second.devices[0].free_bytes == 1234 * MIB
    assert second.rejected[0].device.free_bytes == 777 * MIB
    (entry,) = entries(tmp_path)
    assert (entry.stat().st_mode | entry.parent.stat().st_mode) & 0o077 == 0
    assert not (await discover.scan(lib_dirs=[bundle], cache=False)).cached


async def test_a_hit_does_not_ask_llama_for_its_version(fake_server, logs):
    rows = 'echo "Available devices:"; echo "  MTL0: Apple M4 (9999 MiB, 9990 MiB free)"'
    script = fake_server(
        '[ "$1" = --version ] && echo "version: 11434 (abc1234)" && exit\n'
        f'[ -z "$LISTING" ] && echo system_info: >&2 && exec sleep 100\n{rows}'
    )
    llama = script.rename(script.with_name("llama"))
    await discover.scan(llama_server=llama)
    assert "llama --version" in steps_run(logs)
    logs.clear()
    assert ((await discover.scan(llama_server=llama)).cached, steps_run(logs)) == (True, [])

    llama.write_text('#!/bin/sh\necho "llama 1.4.0"')
    with pytest.raises(discover.DiscoveryError, match=r"is not llama\.cpp's"):
        await discover.scan(llama_server=llama)


@pytest.mark.parametrize("name", ["workstation", "mig", "gb10", "amd"])
async def test_an_entry_holds_the_whole_recording(name, simulate, bundle, rocm):
    simulate(name)
    options = ScanOptions.create([bundle, *rocm["lib_dirs"]])
    async with aclosing(Sensors()) as sensors:
        recording = await Scan(options, sensors).record()

    def entry():
        return CacheEntry(cache_folder(), recording.installation, options, {}, sensors.root)

    entry().store(recording)
    assert entry().load(recording.machine) == recording


CHANGES = {
    "binary": lambda machine, bundle: os.utime(bundle / "llama-server", (1, 1)),
    "library": lambda machine, bundle: os.utime(bundle / "cuda_v13/libggml-cuda.so", (1, 1)),
    "new library": lambda machine, bundle: (bundle / "cuda_v13/libz.so.1").touch(),
    "driver": lambda machine, bundle: setattr(machine.state, "driver_version", b"590.1"),
    "cards": lambda machine, bundle: setattr(machine.state, "card_count", 1),
    "boot": lambda machine, bundle: machine.sysfs.write("proc/sys/kernel/random/boot_id", "2"),
    "access": lambda machine, bundle: (machine.sysfs.root / "dev/nvidiactl").unlink(),
    "lost reading": lambda machine, bundle: machine.break_call("memory", 15),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_change_is_a_miss(change, simulate, own_bundle):
    machine = simulate("pair")
    await discover.scan(lib_dirs=[own_bundle])
    assert (await discover.scan(lib_dirs=[own_bundle])).cached
    CHANGES[change](machine, own_bundle)
    assert not (await discover.scan(lib_dirs=[own_bundle])).cached


async def test_only_relevant_variables_are_in_the_key(simulate, bundle, monkeypatch):
    simulate("pair")
    await discover.scan(lib_dirs=[bundle])
    monkeypatch.setenv("EDITOR", "ed")
    assert (await discover.scan(lib_dirs=[bundle])).cached
    assert not (await discover.scan(lib_dirs=[bundle], env={"ANY": "1"})).cached
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert not (await discover.scan(lib_dirs=[bundle])).cached


async def test_doubtful_scans_are_not_stored(simulate, bundle, llvmpipe, tmp_path):
    await discover.scan(llama_server=llvmpipe)  # no live memory
    machine = simulate("single")
    await discover.scan(lib_dirs=[bundle], env={"CUDA_VISIBLE_DEVICES": ""})
    machine.leave_free(0, 200)
    await discover.scan(lib_dirs=[bundle])
    simulate("single").break_call("cuDeviceGetCount", CRASH)
    await discover.scan(lib_dirs=[bundle])
    assert entries(tmp_path) == []


async def test_a_damaged_or_unwritable_cache_is_a_miss(simulate, bundle, tmp_path, monkeypatch):
    simulate("single")
    await discover.scan(lib_dirs=[bundle])
    (entry,) = entries(tmp_path)
    whole = entry.read_bytes()
    for damaged in (b"", b"\xff" * 99, whole[:-9], whole.replace(b"4090", b"4080")):
        entry.write_bytes(damaged)
        assert not (await discover.scan(lib_dirs=[bundle])).cached
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/not-writable")
    assert (await discover.scan(lib_dirs=[bundle])).devices


async def test_a_cache_that_never_answers_is_passed_over(simulate, bundle, tmp_path):
    simulate("single")
    await discover.scan(lib_dirs=[bundle])
    (entry,) = entries(tmp_path)
    entry.unlink()
    os.mkfifo(entry)  # opening it blocks, as on a dead mount
    report = json.loads(cli("--lib-dir", bundle, "--json", "--timeout", 8).stdout)
    assert (len(report["devices"]), report["cached"], report["problems"]) == (1, False, [])


async def test_another_users_entry_is_not_trusted(simulate, bundle, monkeypatch):
    simulate("single")
    await discover.scan(lib_dirs=[bundle])
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert not (await discover.scan(lib_dirs=[bundle])).cached


async def test_a_backend_that_failed_for_now_is_not_remembered(simulate, bundle, rocm, tmp_path):
    machine = simulate("amd")
    machine.state.cuda_version = 13000
    machine.break_call("cuInit", 999)
    report = await discover.scan(lib_dirs=[bundle, *rocm["lib_dirs"]])
    assert report.devices
    assert entries(tmp_path) == []


async def test_twenty_commands_may_race(simulate, bundle, tmp_path):
    machine = simulate("single")
    commands = [start_cli("--lib-dir", bundle, "--json", "--timeout", 100) for _ in range(20)]
    results = [command.communicate() for command in commands]
    assert [errors for _, errors in results] == [""] * 20
    assert {json.loads(output)["devices"][0]["id"] for output, _ in results} == {machine.uuid(0)}
    assert len(entries(tmp_path)) == 1
    assert (await discover.scan(lib_dirs=[bundle])).cached

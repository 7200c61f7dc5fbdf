import json
import socket

import anyio
import pytest

import discover
from discover.telemetry import heartbeat
from tests.helpers import cli, fetch, start_cli

AMD_CARD = "sys/bus/pci/devices/0000:0a:00.0"


async def one_tick():
    async with discover.Supervisor(llama_server="/not/needed") as gpus:
        return await anext(gpus.heartbeat())


@pytest.mark.asyncio
async def test_a_tick_samples_and_logs_each_card(simulate, logs):
    machine = simulate("pair")
    samples = await one_tick()
    assert samples[1].model_dump(exclude={"measured_at"}) == {
        "device_id": machine.uuid(1),
        "gpu_device": 1,
        "description": "NVIDIA GeForce RTX 4090",
        "vram_used_mb": 900,
        "vram_total_mb": 24564,
        "vram_utilization_pct": 3.7,
        "gpu_utilization_pct": 12,
        "gpu_temp_c": 45,
        "gpu_temp_f": 113,
        "power_watts": 68.5,
    }
    events = [(r["level"].name, r["message"], r["extra"]) for r in logs]
    assert events == [("INFO", "gpu heartbeat", each.model_dump(mode="json")) for each in samples]


@pytest.mark.asyncio
async def test_a_failed_card_is_skipped_and_a_failed_field_is_null(simulate, logs):
    machine = simulate("pair")
    async with discover.Supervisor() as gpus:
        ticks = gpus.heartbeat(0.001)
        await anext(ticks)
        machine.break_call("every_query", 15, card=0)
        machine.break_call("nvmlDeviceGetTemperature", 3)
        machine.break_call("nvmlDeviceGetMemoryInfo_v2", 13)
        (sample,) = await anext(ticks)
    assert (sample.gpu_device, sample.gpu_temp_c, sample.gpu_temp_f) == (1, None, None)
    assert (sample.vram_total_mb, sample.power_watts) == (24564, 68.5)
    assert any(r["level"].name == "DEBUG" and machine.uuid(0) in r["message"] for r in logs)


@pytest.mark.asyncio
async def test_mig_slices_are_sampled_under_their_own_ids(simulate):
    machine = simulate("mig")
    figures = [(s.device_id, s.vram_used_mb, s.gpu_temp_c) for s in await one_tick()]
    assert figures == [(machine.uuid(0), 40, 38), (machine.uuid(1), 9000, 38)]


@pytest.mark.asyncio
async def test_without_nvml_it_warns_once_and_amd_goes_on(simulate, logs):
    machine = simulate("amd")
    async with discover.Supervisor() as gpus:
        ticks = gpus.heartbeat(0.001)
        first = (await anext(ticks))[0]
        machine.state.driver_version = b"580"  # NVML would now count a start
        machine.sysfs.write(f"{AMD_CARD}/mem_info_vram_total", 0)
        machine.sysfs.write(f"{AMD_CARD}/gpu_busy_percent", "")
        second = (await anext(ticks))[0]
    assert (first.device_id, first.vram_used_mb) == ("GPU-00c0ffee12345678", 560)
    assert (first.gpu_utilization_pct, first.gpu_temp_c, first.power_watts) == (7, 52, 41)
    assert (second.vram_utilization_pct, second.gpu_utilization_pct) == (0, None)
    assert [r["level"].name for r in logs].count("WARNING") == 1
    assert machine.state.nvml_starts == 0


@pytest.mark.asyncio
async def test_ticks_keep_to_a_grid(monkeypatch):
    class Clock:
        now = 100.0

        def current_time(self):
            return self.now

        async def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(heartbeat, "anyio", clock := Clock())
    times = []
    async with discover.Supervisor() as gpus:
        ticks = gpus.heartbeat(interval=10)
        for work in (3, 9, 25, 0):
            await anext(ticks)
            times.append(clock.now)
            clock.now += work
    assert times == [100, 110, 120, 150]


@pytest.mark.asyncio
async def test_a_cancelled_wait_does_not_put_off_the_next_tick():
    async with discover.Supervisor() as gpus:
        ticks = gpus.heartbeat(interval=0.5)
        await anext(ticks)
        for _ in range(100):
            with anyio.move_on_after(0.001):
                await anext(ticks)
        with anyio.fail_after(10):
            assert await anext(ticks) == []


@pytest.mark.parametrize("interval", [0, -1, float("nan"), "soon"])
def test_a_bad_interval_is_refused(interval):
    with pytest.raises(discover.InputError, match="positive number"):
        discover.Supervisor().heartbeat(interval)
    assert "positive number" in cli("watch", f"--interval={interval}", status=2).stderr


def test_watch_prints_events_in_a_pipe_and_json_lines_on_request(simulate):
    simulate("pair")
    options = ["--count", 2, "--interval", 0.01]
    events = cli("watch", *options).stdout.splitlines()
    assert len(events) == 4
    assert all("gpu heartbeat" in line and "gpu_temp_f=" in line for line in events)
    lines = cli("watch", "--json", *options).stdout.splitlines()
    assert [json.loads(line)["gpu_device"] for line in lines] == [0, 1, 0, 1]


def test_watch_with_no_nvml_at_all():
    assert cli("watch", "--count", 3, "--interval", 0.01).stderr.count("NVML") <= 1


def test_prometheus_scrape(simulate):
    machine = simulate("single")
    machine.state.cards[0].uuid = b'GPU-"}\n\\'
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "already in use" in cli("watch", "--prometheus", port, status=2).stderr
    from prometheus_client.parser import text_string_to_metric_families as parse

    with start_cli("watch", "--json", "--prometheus", port) as command:
        command.stdout.readline()
        families = list(parse(fetch(f"http://127.0.0.1:{port}/metrics")))
        command.terminate()
    assert command.returncode == 0
    assert {f.name.removeprefix("llama_discover_gpu_"): f.samples[0].value for f in families} == {
        "memory_used_bytes": 900 << 20,
        "memory_total_bytes": 24564 << 20,
        "memory_utilization_ratio": 0.037,
        "utilization_ratio": 0.12,
        "temperature_celsius": 45,
        "power_watts": 68.5,
    }
    assert families[0].samples[0].labels == {"device_id": 'GPU-"}\\n\\'}

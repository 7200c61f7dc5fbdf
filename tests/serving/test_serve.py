import asyncio
import json
import os
import re
import signal
import socket
from contextlib import suppress

import anyio
import psutil
import pytest

import discover
from discover.serving.load_log import LoadLog
from tests.helpers import GIB, MIB, fetch, processes_of_this_test, start_cli, wait_for
from tests.serving.helpers import NO_KERNELS, once
from tests.simulated import models

PROMPT = "my-private-prompt"


def logged_buffers(logs, name):
    lines = [r["message"] for r in logs if r["message"].startswith("llama-server: ")]
    sizes = re.findall(rf" {name} +(\w+) buffer size = +([\d.]+) MiB", "\n".join(lines))
    return sum(map(float, dict(sizes).values())) * MIB


def assert_estimate_is_close(server, logs, child_names):
    for planned, name in zip(server.fit.devices, child_names, strict=True):
        real = logged_buffers(logs, name)
        assert real > 0
        assert -2 * MIB <= planned.buffer_bytes - real <= max(8 * MIB, real * 0.05)


@pytest.mark.asyncio
@pytest.mark.parametrize(("ctx_size", "parallel"), [(512, 1), (32768, 4)])
@pytest.mark.parametrize("model", ["llama_model", "mamba_model"])
async def test_a_real_completion_on_llvmpipe(model, ctx_size, parallel, llvmpipe, logs, request):
    path = request.getfixturevalue(model)
    async with discover.Supervisor(llama_server=llvmpipe) as gpus:
        async with gpus.serve(path, ctx_size=ctx_size, parallel=parallel) as server:
            assert server.url.startswith("http://127.0.0.1:")
            body = {"prompt": PROMPT, "n_predict": 4, "grammar": "root ::= [a-z]{9}"}
            answer = await anyio.to_thread.run_sync(fetch, f"{server.url}/completion", body)
            assert json.loads(answer)["tokens_predicted"] == 4
            assert_estimate_is_close(server, logs, ["Vulkan0"])
            # Vulkan's figure cannot see the server, so the estimate and the claim stand.
            (audit,), (planned,) = server.audits, server.fit.devices
            assert audit.relied_on == "estimate"
            assert audit.available_bytes == pytest.approx(
                planned.free_bytes - logged_buffers(logs, "Vulkan0"), abs=MIB
            )
            assert gpus.available_bytes("Vulkan0") == planned.free_bytes - planned.needed_bytes
        assert not psutil.pid_exists(server.pid)
        assert gpus.available_bytes("Vulkan0") == planned.free_bytes


@pytest.mark.asyncio
async def test_prompts_stay_out_of_logs_even_from_a_verbose_server(
    llvmpipe, llama_model, logs, tmp_path
):
    def send_early(percent):
        with suppress(OSError):
            fetch(f"http://127.0.0.1:{port}/completion", {"prompt": PROMPT, "n_predict": 0})

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    args = ["--verbose", "--log-file", tmp_path / "own.log"]
    async with (
        discover.Supervisor(llama_server=llvmpipe) as gpus,
        gpus.serve(llama_model, args=args, port=port, progress=send_early),
    ):
        await anyio.to_thread.run_sync(send_early, 100)
    assert PROMPT.encode() in (tmp_path / "own.log").read_bytes()
    assert not any(PROMPT in record["message"] for record in logs)


def test_a_request_during_the_load_is_withheld_over_all_its_lines():
    log = LoadLog()
    lines = ["srv  log_server_r: request:  {", '"a": "x: response: y",', '"b": "error: secret"}']
    lines += ["srv  log_server_r: response: {}", "srv  log_server_r: done request: GET /secret"]
    for line in [*lines, "error: out of memory"]:
        log.read(line)
    assert list(log.last_lines) == ["error: out of memory"]


@pytest.mark.asyncio
async def test_two_cards_when_one_is_too_small(simulate, bundle, llama_model, logs):
    machine = simulate("workstation")
    for card, free in ((0, 1200), (2, 1150), (3, 900)):
        machine.leave_free(card, free)
    async with (
        discover.Supervisor(lib_dirs=[bundle]) as gpus,
        gpus.serve(llama_model, ctx_size=98304, parallel=4, args=NO_KERNELS) as server,
    ):
        assert [device.name for device in server.devices] == ["CUDA2", "CUDA1"]
        assert_estimate_is_close(server, logs, ["CUDA0", "CUDA1"])
        for device, audit in zip(server.devices, server.audits, strict=True):
            assert audit.relied_on == "reading"
            assert audit.available_bytes == pytest.approx(audit.estimated_free_bytes, abs=2 * MIB)
            assert gpus.available_bytes(device) == audit.available_bytes  # the claim has ended
        assert gpus.available_bytes("CUDA0") == 900 * MIB  # not even a context
        while not any(record["message"] == "gpu heartbeat" for record in logs):
            await anyio.sleep(0.01)


@pytest.mark.asyncio
async def test_memory_taken_after_preflight_refuses_the_boot(simulate, bundle, llama_model):
    machine = simulate("single", start_ms=100)
    async with discover.Supervisor(lib_dirs=[bundle]) as gpus:
        serving = gpus.serve(
            llama_model, args=NO_KERNELS, progress=lambda _: machine.leave_free(0, 600)
        )
        with pytest.raises(discover.InsufficientMemoryError, match=r"After loading .* on CUDA0"):
            await serving.__aenter__()
        assert psutil.Process().children() == []
        await gpus.refresh()
        assert gpus.available_bytes("CUDA0") == 600 * MIB


def test_a_refused_boot_exits_3(simulate, bundle, llama_model):
    machine = simulate("single", start_ms=400)
    with start_cli(
        "serve", llama_model, "--lib-dir", bundle, "--port", 0, "--", *NO_KERNELS
    ) as command:
        assert "The model fits" in command.stderr.readline()
        machine.leave_free(0, 600)
        assert "0.50 GiB is needed (headroom" in command.stderr.read()
    assert command.returncode == 3


@pytest.mark.asyncio
async def test_a_crash_in_the_load_reports_the_servers_errors(simulate, bundle, llama_model):
    machine = simulate("single", start_ms=100)
    async with discover.Supervisor(lib_dirs=[bundle]) as gpus:
        fails = once(lambda: machine.break_call("cudaMalloc", 2))
        serving = gpus.serve(llama_model, progress=fails)
        with pytest.raises(
            discover.InsufficientMemoryError, match=r"status 1.*unable to allocate CUDA0 buffer"
        ):
            await serving.__aenter__()
        assert gpus.available_bytes("CUDA0") == machine.free_bytes(0)


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("asked", "done"),
    [([], "-ngl 2"), (["-ngl", "99"], "-ngl 2"), (["-ngl", "3"], "-ngl 1"), ([], "--device none")],
)
async def test_a_silent_fall_to_the_cpu_is_refused(asked, done, llvmpipe, fake_server, llama_model):
    spills = fake_server(
        f'case "$*" in *"--fit off"*) set -- "$@" {done};; esac\nexec {llvmpipe} "$@"'
    )
    async with discover.Supervisor(llama_server=spills) as gpus:
        with pytest.raises(discover.LaunchError, match=r"did not put .* model on Vulkan0"):
            await gpus.start(llama_model, args=[*NO_KERNELS, *asked])


@pytest.mark.asyncio
@pytest.mark.parametrize("part", ["draft model", "projector"])
async def test_a_companions_fall_to_the_cpu_is_refused(
    part, llvmpipe, fake_server, llama_model, tmp_path
):
    projector = models.write_projector(tmp_path / "eyes.gguf", models.WIDTH, layers=1, width=256)
    asked, to_cpu = {
        "draft model": (["-md", llama_model], "-ngld 0"),
        "projector": (["--mmproj", projector], "--no-mmproj-offload"),
    }[part]
    spills = fake_server(
        f'case "$*" in *"--fit off"*) set -- "$@" $SPILL;; esac\nexec {llvmpipe} "$@"'
    )
    async with discover.Supervisor(llama_server=spills) as gpus:
        assert (await gpus.start(llama_model, args=[*NO_KERNELS, *asked])).returncode is None
    async with discover.Supervisor(llama_server=spills, env={"SPILL": to_cpu}) as gpus:
        with pytest.raises(discover.LaunchError, match=f"did not put the {part} on Vulkan0"):
            await gpus.start(llama_model, args=[*NO_KERNELS, *asked])


@pytest.mark.asyncio
async def test_what_was_planned_for_the_cpu_may_go_there(llvmpipe, llama_model):
    async with discover.Supervisor(llama_server=llvmpipe) as gpus:
        part = await gpus.start(llama_model, args=[*NO_KERNELS, "-ngl", "2"])
        assert 0 < part.audits[0].weight_bytes < 5 * MIB
        for off in (["-ngld", "0"], ["-devd", "none"], ["-otd", ".*=CPU"]):
            args = [*NO_KERNELS, "-md", llama_model, *off]
            async with gpus.serve(llama_model, args=args) as drafted:
                assert 10 * MIB < drafted.audits[0].weight_bytes < 11 * MIB


@pytest.mark.asyncio
async def test_serve_takes_over_a_claim_without_counting_it_again(simulate, bundle, llama_model):
    simulate("single").leave_free(0, 1024)
    async with discover.Supervisor(lib_dirs=[bundle]) as gpus, gpus.reserve(GIB) as claim:
        with pytest.raises(discover.InsufficientMemoryError):
            await gpus.serve(llama_model, args=NO_KERNELS).__aenter__()
        async with gpus.serve(llama_model, args=NO_KERNELS, claim=claim) as server:
            assert gpus.available_bytes("CUDA0") == server.audits[0].available_bytes
            with pytest.raises(discover.InputError, match="claim"):
                await gpus.serve(llama_model, claim=claim).__aenter__()


@pytest.mark.asyncio
async def test_concurrent_launches_take_different_cards(simulate, bundle, llama_model):
    machine = simulate("pair")
    machine.leave_free(0, 1000)
    machine.leave_free(1, 1000)
    both_up = asyncio.Barrier(2)

    async def launch():
        async with gpus.serve(llama_model, args=NO_KERNELS) as server:
            await both_up.wait()
            return server.devices[0].name

    async with discover.Supervisor(lib_dirs=[bundle]) as gpus:
        assert sorted(await asyncio.gather(launch(), launch())) == ["CUDA0", "CUDA1"]


@pytest.mark.asyncio
async def test_a_claim_ends_when_its_server_dies(llvmpipe, llama_model):
    async with (
        discover.Supervisor(llama_server=llvmpipe) as gpus,
        gpus.serve(llama_model, args=NO_KERNELS) as server,
    ):
        os.kill(server.pid, signal.SIGKILL)
        assert await server.wait() == -signal.SIGKILL
        assert gpus.available_bytes("Vulkan0") == server.fit.devices[0].free_bytes


@pytest.mark.asyncio
async def test_a_unix_socket_and_a_path_prefix_are_followed(
    llvmpipe, llama_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    args = [*NO_KERNELS, "--host", "llama.sock", "--api-prefix", "/v"]
    async with discover.Supervisor(llama_server=llvmpipe) as gpus:
        with anyio.fail_after(60):
            async with gpus.serve(llama_model, args=args) as server:
                assert (server.url, (tmp_path / "llama.sock").is_socket()) == (
                    "unix://llama.sock",
                    True,
                )


@pytest.mark.parametrize(("number", "status"), [("SIGINT", 0), ("SIGTERM", 0), ("SIGKILL", -9)])
def test_the_server_does_not_outlive_the_command(number, status, simulate, bundle, llama_model):
    simulate("single")
    with start_cli(
        "serve", llama_model, "--lib-dir", bundle, "--port", 0, "--", *NO_KERNELS
    ) as command:
        url = command.stdout.readline().split()[-1]
        assert json.loads(fetch(f"{url}/health")) == {"status": "ok"}
        said = [command.stderr.readline() for _ in range(4)]
        command.send_signal(getattr(signal, number))
        assert command.stderr.read() == ""
    assert "memory audit on CUDA0" in said[2]
    assert "gpu heartbeat" in said[3]
    assert command.returncode == status
    wait_for(lambda: not processes_of_this_test())


def test_buffers_are_summed_for_their_device():
    log = LoadLog()
    lines = [
        "OpenCL model buffer size = 8.00 MiB",
        "CPU_Mapped model buffer size = 1.00 MiB",
        "OpenCL compute buffer size = 9.00 MiB",
        "OpenCL compute buffer size = 2.00 MiB",
        "llama_context: constructing llama_context",
        "OpenCL compute buffer size = 1.00 MiB",
    ]
    for line in lines:
        log.read(line)
    assert log.allocated("GPUOpenCL") == (8 * MIB, 3 * MIB)

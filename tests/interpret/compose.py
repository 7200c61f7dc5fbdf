"""Builds recordings of machines that cannot be run here."""

from discover.interpret.report import interpret
from discover.records.recording import (
    ChildRun,
    Findings,
    Installation,
    Library,
    Machine,
    Readings,
    Recording,
    VariantRun,
)


def library(backend, folder="/llama", **facts):
    stem = {"ROCm": "hip"}.get(backend, backend.lower())
    return Library(backend, f"{folder}/libggml-{stem}.so", folder, **facts)


def run(*rows, stderr=(), variant=None, **findings):
    """Each row is (name, description, total MiB)."""
    listed = [f"  {name}: {text} ({mib} MiB, {mib - 100} MiB free)" for name, text, mib in rows]
    listing = ChildRun("exited", 0, ("Available devices:", *listed), tuple(stderr))
    return VariantRun(variant, listing=listing, findings=Findings(complete=True, **findings))


def recording(*runs, builtin=(), environment=None, readings=None, platform="linux", **machine):
    variants = tuple(each.variant for each in runs if each.variant)
    return Recording(
        origin="composed",
        platform=platform,
        environment=environment or {},
        installation=Installation("/llama/llama-server", "/llama", tuple(builtin), variants),
        machine=Machine(**machine),
        readings=readings or Readings(),
        runs=runs,
    )


def report(*runs, **rest):
    return interpret(recording(*runs, **rest))

"""Finds what ended a run, among the several lines that one failure prints.

The first line with a real cause counts, and those after it only add detail. A failed allocation
counts only if the run does not get past it, since llama.cpp and Ollama both retry.
"""

from dataclasses import dataclass, replace

from discover import backends
from discover.backends.lines import Says
from discover.interpret.parse.facts import Fact

_MAX_FAILURES = 32
_OF_MEMORY = (Says.ALLOCATION_FAILED, Says.OUT_OF_MEMORY)
_VAGUE = (Says.ABORT, Says.CRASH)
_CAUSES = (*_OF_MEMORY, Says.BUSY, Says.NO_CODE, Says.OLD_DRIVER, Says.FAULT, *_VAGUE)


@dataclass(frozen=True)
class Failure:
    cause: Says
    quote: str
    backend: str | None = None
    device: str | None = None  # as the run names it
    gfx_target: str | None = None
    size: int | None = None
    purpose: str | None = None

    @property
    def is_of_memory(self) -> bool:
        return self.cause in _OF_MEMORY


class FailureReader:
    def __init__(self) -> None:
        self.may_hold_prompts = False  # then only the table's own words are kept
        self.has_loaded = False
        self._settled: list[Failure] = []
        self._latest: Failure | None = None

    @property
    def failures(self) -> list[Failure]:
        return list(dict.fromkeys(filter(None, [*self._settled, self._latest])))

    @property
    def no_room(self) -> Failure | None:
        return next((f for f in self.failures if f.is_of_memory or f.cause is Says.BUSY), None)

    def forget(self) -> None:
        self._settled, self._latest = [], None

    def take(self, fact: Fact) -> None:
        latest = self._latest
        if fact.says in _CAUSES:
            failure = self._failure_in(fact)
            self._latest = _combined(latest, failure) if latest else failure
        elif fact.says is Says.WHERE and latest and not latest.device:
            self._latest = _placed(latest, fact)
        elif fact.says in (Says.RETRYING, Says.LOADED):
            self.has_loaded |= fact.says is Says.LOADED and not fact.line.purpose
            self._go_on(was_retried=fact.says is Says.RETRYING)

    def _go_on(self, was_retried: bool) -> None:
        """A fatal failure that is followed by progress belongs to an earlier run."""
        latest, self._latest = self._latest, None
        survived = not latest or was_retried or latest.cause is Says.ALLOCATION_FAILED
        if latest and not survived and len(self._settled) < _MAX_FAILURES:
            self._settled = list(dict.fromkeys([*self._settled, latest]))

    def _failure_in(self, fact: Fact) -> Failure:
        match, backend, device = fact.match, fact.backend, None
        if buffer := fact.text("name"):
            device = None if backends.is_host_buffer(buffer) else buffer.partition("_")[0]
            backend = backends.of_device(device or "CPU")[0]
        elif backend and (index := fact.text("index")):
            device = f"{backend.name}{int(index)}"
        if self.may_hold_prompts:
            quote = (fact.line.gist or match[0]) if fact.says in (Says.FAULT, Says.ABORT) else ""
            if backend not in backends.BACKENDS:
                backend = device = None
        else:
            quote = match.string[match.start() :][:300]
            quote = quote.removesuffix('"') if quote.count('"') % 2 else quote  # Ollama's own quote
        return Failure(
            cause=fact.says,
            quote=quote,
            backend=backend.name if backend else None,
            device=device,
            gfx_target=fact.text("gfx"),
            size=fact.size("size"),
            purpose=fact.line.purpose,
        )


def _combined(first: Failure, then: Failure) -> Failure:
    if first.is_of_memory and then.is_of_memory:
        is_fatal = Says.OUT_OF_MEMORY in (first.cause, then.cause)
        return replace(
            first,
            cause=Says.OUT_OF_MEMORY if is_fatal else Says.ALLOCATION_FAILED,
            backend=first.backend or then.backend,
            device=first.device or then.device,
            size=first.size or then.size,
            purpose=first.purpose or then.purpose,
        )
    if then.cause in _VAGUE:
        was_open = first.cause is Says.ALLOCATION_FAILED  # and now we know that it was fatal
        return replace(first, cause=Says.OUT_OF_MEMORY) if was_open else first
    if first.cause in (*_VAGUE, Says.ALLOCATION_FAILED):
        return then
    return first


def _placed(failure: Failure, where: Fact) -> Failure:
    index = int(where.match["index"])
    if where.text("switching"):
        index += 1  # ggml names the card that it was leaving
    wanted_a_context = where.text("asking") or where.text("switching")
    cause = Says.BUSY if failure.is_of_memory and wanted_a_context else failure.cause
    return replace(failure, cause=cause, device=f"{failure.backend}{index}")

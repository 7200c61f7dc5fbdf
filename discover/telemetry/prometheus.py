"""Serves the latest heartbeat as Prometheus metrics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from discover.records.errors import InputError
from discover.records.sample import Sample
from discover.records.text import MIB, printable

# The metric, its help text, the sample's field, and the factor to base units.
_METRICS = [
    ("memory_used_bytes", "GPU memory in use", "vram_used_mb", MIB),
    ("memory_total_bytes", "GPU memory in all", "vram_total_mb", MIB),
    ("memory_utilization_ratio", "Share of GPU memory in use", "vram_utilization_pct", 0.01),
    ("utilization_ratio", "Share of time that the GPU is busy", "gpu_utilization_pct", 0.01),
    ("temperature_celsius", "GPU temperature", "gpu_temp_c", 1),
    ("power_watts", "Power drawn by the card", "power_watts", 1),
]


class _Latest(Collector):
    """Holds one tick only, so that a card which stops answering leaves no stale figure."""

    samples: Sequence[Sample] = ()

    def publish(self, samples: Sequence[Sample]) -> None:
        self.samples = samples

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, summary, field, factor in _METRICS:
            metric = GaugeMetricFamily(f"llama_discover_gpu_{name}", summary, labels=["device_id"])
            for sample in self.samples:
                if (value := getattr(sample, field)) is not None:
                    metric.add_metric([printable(sample.device_id)], round(value * factor, 6))
            yield metric


@contextmanager
def exporter(host: str, port: int) -> Iterator[Callable[[Sequence[Sample]], None]]:
    """Yields the function that publishes a tick."""
    latest, registry = _Latest(), CollectorRegistry()
    registry.register(latest)
    try:
        server, thread = start_http_server(port, host, registry)
    except OSError as error:
        raise InputError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
    try:
        yield latest.publish
    finally:
        server.shutdown()
        server.server_close()
        thread.join()

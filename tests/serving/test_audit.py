import pytest

import discover
from tests.helpers import GIB


def audit(free=None, total=24, **changes):
    reading = (
        None
        if free is None
        else discover.MemoryReading(total_bytes=total * GIB, free_bytes=free * GIB)
    )
    inputs = {
        "weight_bytes": 14 * GIB,
        "free_before": 20 * GIB,
        "reserve": {"SSM state pool": 3 * GIB, "scratch": GIB, "prefill": 0},
        "parallel": 4,
        "ctx_size": 8192,
    }
    return discover.audit_memory(reading=reading, **(inputs | changes))


@pytest.mark.parametrize(
    ("reading", "available", "relied_on"),
    [({"free": 4}, 4, "reading"), ({}, 6, "estimate"), ({"free": 0, "total": 0}, 6, "estimate")],
)
def test_the_reading_is_used_when_there_is_one(reading, available, relied_on):
    result = audit(**reading)
    assert (result.available_bytes, result.relied_on) == (available * GIB, relied_on)
    assert (result.estimated_free_bytes, result.reserve_bytes) == (6 * GIB, 4 * GIB)


def test_zero_free_of_a_real_total_is_a_full_card():
    with pytest.raises(discover.InsufficientMemoryError) as raised:
        audit(free=0)
    assert str(raised.value) == (
        "After loading 14.00 GiB of weights, 0.00 GiB remains, but 4.00 GiB is needed "
        "(SSM state pool 3.00 GiB, scratch 1.00 GiB). "
        "Reduce --parallel (now 4) or --ctx-size (now 8192)."
    )
    assert (raised.value.needed_bytes, raised.value.available_bytes) == (4 * GIB, 0)


def test_buffers_count_against_the_estimate_which_never_goes_negative():
    with pytest.raises(discover.InsufficientMemoryError, match="or use a smaller model") as raised:
        audit(buffer_bytes=9 * GIB, parallel=1)
    assert raised.value.available_bytes == 0
    assert "--parallel" not in str(raised.value)


def test_a_pass_logs_each_non_zero_term_and_a_summary(logs):
    audit(free=5)
    assert [record["message"] for record in logs] == [
        "reserve: SSM state pool 3.00 GiB",
        "reserve: scratch 1.00 GiB",
        "memory audit: weights 14.00 GiB, estimated free 6.00 GiB, actual free 5.00 GiB, "
        "reserve 4.00 GiB",
    ]


def test_a_negative_size_is_refused():
    with pytest.raises(discover.InputError, match="scratch"):
        audit(reserve={"scratch": -1})

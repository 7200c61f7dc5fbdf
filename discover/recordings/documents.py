"""Recordings as JSON files."""

import json

from pydantic import TypeAdapter, ValidationError

from discover.recordings.migrate import migrated
from discover.records.errors import InputError
from discover.records.recording import FORMAT_VERSION, Recording

MAX_RUNS, MAX_CARDS = 64, 1024
RECORDING = TypeAdapter(Recording)


def parse_recording(text: str) -> Recording:
    """Raises InputError with a message that completes a sentence about the file."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"is a damaged recording: {error}") from None
    if not isinstance(document, dict) or "format_version" not in document:
        raise InputError("is not a recording: it has no format_version; `record` makes one")
    version = document["format_version"]
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade llama-discover"
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"is a damaged recording: {version!r:.40} is not a format version")
    try:
        current = text if version == FORMAT_VERSION else json.dumps(migrated(document))
        recording = RECORDING.validate_json(current)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "JSON"
        raise InputError(f"is a damaged recording: {where}: {first['msg']}") from None
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise InputError(
            f"is a damaged recording: it is not laid out as format {version}"
        ) from None
    _check_size(recording)
    return recording


def _check_size(recording: Recording) -> None:
    machine = recording.machine
    answers = [driver for run in recording.runs for driver in run.findings.drivers.values()]
    lists = [
        machine.cards,
        machine.pci_cards or (),
        recording.disturbances,
        answers,
        *(driver.cards for driver in answers),
        *(run.findings.devices for run in recording.runs),
    ]
    if len(recording.runs) > MAX_RUNS or max(map(len, lists)) > MAX_CARDS:
        raise InputError(f"holds more than {MAX_RUNS} runs or {MAX_CARDS} cards")

"""Saves a recording that is fit for a public bug report."""

import getpass
import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from discover.interpret.variables import loader_folders
from discover.recordings.documents import RECORDING
from discover.recordings.files import write_atomically
from discover.recordings.redact import Redactor
from discover.records.errors import InputError
from discover.records.recording import Recording


def to_document(recording: Recording) -> Any:
    return RECORDING.dump_python(recording, mode="json")


def save_recording(recording: Recording, path: Path, environment: Mapping[str, str]) -> None:
    """Write it with secrets and names removed."""
    # `fit` takes a model in the same place on the command line, so this is an easy slip.
    if path.suffix != ".json" and os.path.isfile(path) and path.stat().st_size:
        raise InputError(f"{path} exists and is not a .json file, so it is left as it is")
    home = os.path.expanduser("~")
    users = [os.path.basename(home)] if home != "~" else []
    users += [environment.get(name, "") for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER")]
    with suppress(OSError, KeyError):  # a container's user may have no name
        users.append(getpass.getuser())
    host = socket.gethostname()
    folders = [home, *_folders_of(recording)]
    folders += map(os.path.realpath, filter(os.path.isabs, list(folders)))
    redactor = Redactor(users, [host, host.split(".")[0]], folders, environment)
    document = redactor.document(to_document(recording))
    try:
        write_atomically(path, f"{json.dumps(document, indent=1)}\n".encode())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _folders_of(recording: Recording) -> list[str]:
    folders = loader_folders(recording.platform, recording.environment)
    if found := recording.installation:
        folders += [found.folder, os.path.dirname(found.server), *found.extra_dirs]
        folders += [library.folder for library in (*found.builtin, *found.variants)]
    return folders

"""Where a server listens, and whether anything else does.

Some builds set SO_REUSEPORT, so a second server can bind a port that is in use and take half of
its requests. A bind that works therefore proves little, and the list of listeners decides.
"""

import errno
import os
import socket
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from discover import _deferred
from discover.planning import arguments as flags
from discover.planning.arguments import ServerArgs
from discover.records.errors import InputError

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
Endpoint = tuple[str, int]  # an IP address and a port, or a socket file's real path and 0


@dataclass(frozen=True)
class Address:
    hosts: tuple[str, ...]  # as the server is told them; the first is the one in the URL
    port: int
    prefix: str
    tls: bool
    is_any_port: bool
    endpoints: tuple[Endpoint, ...] = ()

    @classmethod
    def choose(cls, port: int, args: ServerArgs) -> "Address":
        """Port 0 picks a free one. A taken address is refused: its owner would answer for ours."""
        hosts = [host.strip() for host in (args.given(flags.HOST) or "127.0.0.1").split(",")]
        wanted = args.given(flags.PORT) or str(port)
        if not wanted.isdecimal() or int(wanted) > 65535:
            raise InputError(f"the port must be between 0 and 65535, not {wanted}")
        if not all(hosts):
            raise InputError(f"--host has an empty address: {args.given(flags.HOST)}")
        prefix = args.value(flags.API_PREFIX) or ""
        tls = args.has(flags.SSL_KEY_FILE) and args.has(flags.SSL_CERT_FILE)
        return cls(tuple(hosts), int(wanted), prefix, tls, not int(wanted))._tried()

    @property
    def url(self) -> str:
        if is_socket_file(self.hosts[0]):
            return f"unix://{self.hosts[0]}"
        host = f"[{self.reachable}]" if ":" in self.reachable else self.reachable
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}{self.prefix}"

    @property
    def reachable(self) -> str:
        return _LOOPBACK_FOR.get(self.hosts[0], self.hosts[0])

    def clash(self, others: Iterable[Endpoint]) -> Endpoint | None:
        """The one of our endpoints that cannot be bound beside `others`."""
        return next((e for other in others for e in self.endpoints if _overlap(e, other)), None)

    def moved(self) -> "Address":
        """The same with another free port."""
        return replace(self, port=0)._tried()

    def remove_dead_sockets(self) -> None:
        """A server leaves its socket file behind, and the next cannot bind until it has gone."""
        for path in filter(is_socket_file, self.hosts):
            with suppress(OSError):
                if _is_dead_socket(path):
                    os.remove(path)

    def is_shared(self) -> bool:
        """Whether two sockets listen on one of our endpoints. This may take a while."""
        return any(
            port and _listeners(host, port).count((host, port)) > 1 for host, port in self.endpoints
        )

    def is_held_by(self, pid: int) -> bool:
        """Whether that process, or one that it started, listens here. True if we cannot tell."""
        psutil = _deferred.psutil
        try:
            process = psutil.Process(pid)
            family = [process, *process.children(recursive=True)]
            sockets = [each for member in family for each in member.net_connections("all")]
        except psutil.NoSuchProcess:
            return False
        except (psutil.Error, OSError):
            return True
        if is_socket_file(self.hosts[0]):
            return any(each.family not in (socket.AF_INET, socket.AF_INET6) for each in sockets)
        return any(e.status == psutil.CONN_LISTEN and e.laddr[1] == self.port for e in sockets)

    def _tried(self) -> "Address":
        port, endpoints = self.port, []
        for host in self.hosts:
            try:
                if is_socket_file(host):
                    endpoints.append(_try_socket_file(host))
                else:
                    endpoints.append(_try_port(host, port))
                    port = endpoints[-1][1]
            except (OSError, ValueError) as error:
                reason = str(getattr(error, "strerror", None) or error).split(" (while")[0]
                where = label((host, 0 if is_socket_file(host) else port))
                raise InputError(f"cannot listen on {where}: {reason}") from None
        return replace(self, port=port, endpoints=tuple(endpoints))


def is_socket_file(host: str) -> bool:
    return host.endswith(".sock")


def label(endpoint: Endpoint) -> str:
    host, port = endpoint
    return f"{host}:{port}" if port else host


def _try_port(host: str, port: int) -> Endpoint:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as trial:
            return trial.getsockname()[0], trial.getsockname()[1]
    except OSError as error:
        if error.errno != errno.EADDRINUSE or not hasattr(socket, "SO_REUSEPORT"):
            raise
        # For a minute after such a build stops, its closed connections refuse any other bind.
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            trial.bind((host, port))  # without listening, which would take a rival's requests
            endpoint = trial.getsockname()[0], port
        if sys.platform != "linux" or any(
            _overlap(endpoint, other) for other in _listeners(*endpoint)
        ):
            raise
        return endpoint


def _try_socket_file(path: str) -> Endpoint:
    if not hasattr(socket, "AF_UNIX"):
        raise OSError("this system has no Unix sockets")
    if os.path.lexists(path) and not _is_dead_socket(path):
        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    return os.path.realpath(path), 0


def _is_dead_socket(path: str) -> bool:
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        return False
    with socket.socket(socket.AF_UNIX) as trial:
        trial.setblocking(False)
        return trial.connect_ex(path) == errno.ECONNREFUSED


def _listeners(host: str, port: int) -> list[Endpoint]:
    """Those on that port, at any address of the same family as `host`."""
    psutil = _deferred.psutil
    with suppress(psutil.Error, OSError):  # macOS shows sockets only to root
        return [
            (each.laddr.ip, port)
            for each in psutil.net_connections("tcp6" if ":" in host else "tcp4")
            if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port
        ]
    return []


def _overlap(one: Endpoint, other: Endpoint) -> bool:
    (host, port), (other_host, other_port) = one, other
    is_everywhere = host in _LOOPBACK_FOR or other_host in _LOOPBACK_FOR
    return port == other_port and (host == other_host or is_everywhere)

"""`ipc://` and `tcp://` addresses, and the listening sockets behind them."""

from __future__ import annotations

import asyncio
import errno
import ipaddress
import os
import re
import secrets
import socket
import struct
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias
from urllib.parse import urlsplit

from kvferry.transport import forks

MAX_PATH_BYTES = 107
REST_S = 0.1
"""How long a listener waits before it tries again, when the process is out of descriptors."""

_BACKLOG = 1024
_CREDENTIALS = struct.Struct("iII")


class Ipc(NamedTuple):
    """A Unix socket. A path that starts with "@" is in the abstract namespace."""

    path: str

    def __str__(self) -> str:
        return f"ipc://{self.path}"

    @property
    def abstract(self) -> bool:
        return self.path.startswith("@")

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_UNIX

    @property
    def sockaddr(self) -> str:
        return "\0" + self.path[1:] if self.abstract else self.path


class Tcp(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"tcp://[{self.host}]:{self.port}" if ":" in self.host else f"tcp://{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """None if the host is a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def loopback(self) -> bool:
        return self.ip is not None and self.ip.is_loopback

    @property
    def wildcard(self) -> bool:
        return self.ip is not None and self.ip.is_unspecified

    def resolve(self) -> Tcp:
        """With a numeric host: IPv4 if the name has it, so that both ends choose alike. May block."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise OSError(f"can't resolve the host of {self}: {error}") from None
        return Tcp(str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0]), self.port)

    def local_host(self) -> str:
        """This machine's address on the route to that one. No packet is sent."""
        far = self.resolve()
        with socket.socket(far.family, socket.SOCK_DGRAM) as probe:
            probe.connect((far.host, far.port or 1))
            return str(probe.getsockname()[0])


Address: TypeAlias = Ipc | Tcp


def parse(text: str) -> Address:
    """Raises ValueError with the cause."""
    if isinstance(text, str) and not text.startswith("ipc://") and ("@" in text or "?" in text):  # so don't repeat it
        raise ValueError("an address holds no credentials or query; pass `secret` instead")
    if not isinstance(text, str) or not text.startswith(("ipc://", "tcp://")) or "\0" in text:
        raise ValueError(f"an address is 'ipc://PATH' or 'tcp://HOST:PORT', not {text!r}")
    if text.startswith("ipc://"):
        path = text.removeprefix("ipc://")
        if not 0 < len(os.fsencode(path)) <= MAX_PATH_BYTES:
            raise ValueError(f"the path of an ipc:// address has 1 to {MAX_PATH_BYTES} bytes, unlike {text!r}")
        return Ipc(path)
    try:
        parts = urlsplit(text.removesuffix("*") + "0" if text.endswith(":*") else text)
        if not parts.hostname or parts.port is None or parts.path or parts.fragment:
            raise ValueError(f"a tcp:// address is 'tcp://HOST:PORT', with an IPv6 host in brackets, not {text!r}")
    except ValueError as error:
        raise ValueError(f"bad address: {error}") from None
    return Tcp("0.0.0.0" if parts.hostname == "*" else parts.hostname, parts.port)


async def connect(sock: socket.socket, address: Address) -> None:
    """A tcp address must be resolved. The socket is left non-blocking."""
    sock.setblocking(False)
    if isinstance(address, Ipc):
        sock.connect(address.sockaddr)  # a local connect succeeds or fails at once
    else:
        await asyncio.get_running_loop().sock_connect(sock, (address.host, address.port))


class Credentials(NamedTuple):
    pid: int
    uid: int
    gid: int


def peer_of(sock: socket.socket) -> Credentials:
    """Who is at the other end of a Unix socket."""
    return Credentials(*_CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)))


def ipc_folder() -> Path:
    folder = Path(tempfile.gettempdir())
    return folder if len(os.fsencode(folder)) <= MAX_PATH_BYTES - 50 else Path("/tmp")


def private_ipc(*, single_use: bool = False) -> Ipc:
    """A fresh address in the temporary folder. Also clears away the sockets of this user's killed engines.

    A `single_use` one says by its name that it is told to nobody until it listens, and that it will never listen again.
    """
    folder, prefix = ipc_folder(), f"kvferry-{os.getuid()}-"
    for path in folder.glob(f"{prefix}*-*.sock*"):
        if not Path("/proc", path.name.removeprefix(prefix).partition("-")[0]).exists():
            with suppress(OSError):
                _remove_if_dead(path)
    return Ipc(str(folder / f"{prefix}{os.getpid()}-{'e' * single_use}{secrets.token_hex(6)}.sock"))


def is_single_use(address: str) -> bool:
    return re.fullmatch(r"ipc://.*/kvferry-\d+-\d+-e[0-9a-f]{12}\.sock", address) is not None


def _remove_if_dead(path: Path) -> None:
    if path.is_socket() and path.lstat().st_uid == os.getuid():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink(missing_ok=True)


class Listener:
    """A listening socket. Unlike ZeroMQ's own bind it never takes over a live address, and it removes its file."""

    def __init__(self, address: Address) -> None:
        """A tcp address must be resolved."""
        self.socket = socket.socket(address.family)
        self._file: Path | None = None
        try:
            if isinstance(address, Tcp):
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                if address.family == socket.AF_INET6:  # so that [::] takes IPv4 too, whatever the system's default
                    self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
                self.socket.bind(address)
                address = Tcp(address.host, self.socket.getsockname()[1])
            elif address.abstract:
                self.socket.bind(address.sockaddr)
            else:
                _remove_if_dead(Path(address.path))
                os.fchmod(self.socket.fileno(), 0o600)  # before the file exists, so it is never open to others
                self.socket.bind(address.path)
                self._file = Path(address.path).absolute()
            self.socket.listen(_BACKLOG)
            self.socket.setblocking(False)
        except OSError as error:
            self.close()
            raise OSError(error.errno, f"can't listen at {address}: {error.strerror}") from None
        self.address = address
        forks.claim(self, address if isinstance(address, Tcp) else address.sockaddr)

    def close(self) -> None:
        forks.release(self)
        if self._file is not None:
            self._file.unlink(missing_ok=True)
            self._file = None
        self.socket.close()


class Acceptor:
    """Hands each caller of a listener to `admit`, as a non-blocking socket that it then owns.

    With `own_user`, other users' callers are turned away from an abstract address, which has no file mode to guard it.
    """

    def __init__(self, listener: Listener, admit: Callable[[socket.socket], None], *, own_user: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket = listener.socket
        self._admit: Callable[[socket.socket], None] | None = admit
        self._uid = (
            os.getuid() if own_user and isinstance(listener.address, Ipc) and listener.address.abstract else None
        )
        self._resting: asyncio.TimerHandle | None = None
        self._watch()

    def close(self) -> None:
        """Leaves the listener open."""
        if self._resting is not None:
            self._resting.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._admit = None

    def _watch(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors: the caller stays in the backlog, and would keep the loop spinning
            self._loop.remove_reader(self._socket.fileno())
            self._resting = self._loop.call_later(REST_S, self._watch)
            return
        if self._admit is None or (self._uid is not None and peer_of(sock).uid != self._uid):
            sock.close()
        else:
            sock.setblocking(False)
            self._admit(sock)

"""What the process around an engine does to it: forks, a small /dev/shm, and other users."""

import asyncio
import ctypes
import fcntl
import mmap
import os
import signal
import socket
import stat
import subprocess
from pathlib import Path

import pytest
import seam.network
from party import PLANES, Party, aftermath, halfway, soon
from support import free_port, make_extent, make_pool, prompt

from kvferry.engine import BlockingEngine, Engine

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

NOBODY = 65534
CLONE_NEWNS = 0x20000


def target(link):
    """Nothing, if another thread has closed that descriptor meanwhile."""
    try:
        return str(link.readlink())
    except FileNotFoundError:
        return ""


def in_child(call):
    """The text of what a call returns or raises in a forked child."""
    out, into = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.alarm(30)
            os.write(into, repr(call()).encode())
        except Exception as error:
            os.write(into, repr(error).encode())
        finally:
            os._exit(0)
    os.close(into)
    with os.fdopen(out) as answer:
        text = answer.read()
    assert os.waitpid(pid, 0)[1] == 0
    return text


class Host(Party):
    def fork_and_use(self, source):
        handle, extent = self.handles["A"], make_extent(self.pool, prompt(16))
        blocking = BlockingEngine(make_pool())
        waiting = blocking.receive("A", None, source=self.engine.address)

        def close_both():
            blocking.close()
            with pytest.raises(StopIteration):
                self.engine.close().send(None)

        calls = [
            lambda: self.engine.send("B", extent),
            lambda: self.engine.receive("B", None, source=source),
            handle.cancel,
            lambda: handle.__await__().send(None),
            lambda: blocking.send("B", extent),
            waiting.result,
            close_both,
        ]
        with blocking:
            return [in_child(call) for call in calls]

    def fork_a_helper(self, fifo, guarded=True):
        """A child that lives until the test closes this pipe, like a data loader's worker."""
        held, (ready, telling) = os.open(fifo, os.O_RDONLY), os.pipe()
        if not guarded:
            seam.network.leave_sockets_open_in_forks()
        if not os.fork():
            os.write(telling, b"1")
            os.read(held, 1)
            os._exit(0)
        os.read(ready, 1)

    def shrink_dev_shm(self):
        if ctypes.CDLL(None).unshare(CLONE_NEWNS):
            return False
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        return not subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm"]).returncode

    def as_nobody(self, address):
        """What another user finds at an address."""

        def visit():
            os.setuid(NOBODY)
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect(address.removeprefix("ipc://").replace("@", "\0"))
                return "greeted" if sock.recv(1) else "shut out"

        return in_child(visit)

    def become_nobody(self):
        os.setuid(NOBODY)


@pytest.mark.parametrize("plane", PLANES)
async def test_a_forked_child_gets_a_clear_error_and_the_parent_goes_on(cast, plane):
    prefill, decode = await cast.here(**PLANES[plane]), await cast.apart(Host)
    futures = await halfway(prefill, decode)
    *errors, closed = await decode.fork_and_use(prefill.address)
    assert all("opened before a fork" in error for error in errors), errors
    assert closed == "None"
    prefill.advance("A", 128)
    assert all(await soon(asyncio.gather(*futures)))
    await aftermath(prefill, decode)
    await aftermath(decode, await cast.here())


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("forker", ["sender", "receiver"])
async def test_a_child_that_lives_on_holds_neither_its_parents_links_nor_its_address(cast, forker, transport):
    options = {"listen": f"ipc://{cast.folder}/host"}
    if transport == "tcp":
        options = {"listen": f"tcp://127.0.0.1:{free_port()}", "data_port": free_port(), "transport": "tcp"}
    host, peer = await cast.apart(Host, **options), await cast.here(transport=transport)
    sent, received = await halfway(*((host, peer) if forker == "sender" else (peer, host)))
    os.mkfifo(fifo := cast.folder / "fifo")
    with fifo.open("r+b", buffering=0):
        await host.fork_a_helper(fifo)
        (sent if forker == "sender" else received).cancel()
        host.kill()
        assert (await soon(received if forker == "sender" else sent, 15)).reason == "peer_lost"
        await aftermath(await cast.apart(**options), peer)


async def test_without_that_guard_the_child_keeps_the_address(cast):
    host = await cast.apart(Host, listen=(address := f"ipc://{cast.folder}/host"))
    os.mkfifo(fifo := cast.folder / "fifo")
    with fifo.open("r+b", buffering=0):
        await host.fork_a_helper(fifo, guarded=False)
        host.kill()
        with pytest.raises(OSError, match="in use"):
            await Engine(make_pool(), listen=address).start()


async def test_a_pool_of_128_mib_works_where_dev_shm_has_64(cast):
    host = cast.process(Host)
    if not await host.shrink_dev_shm():
        pytest.skip("needs the right to mount")
    await host.keep_files_in(cast.folder)
    host.address = await host.open(pool={"num_blocks": 16384})
    await aftermath(host, await cast.here())


async def test_the_sockets_are_private_and_shared_memory_can_be_neither_written_nor_shrunk(cast):
    prefill = await cast.apart()
    assert [stat.S_IMODE(path.stat().st_mode) for path in cast.folder.iterdir()] == [0o600] * 2
    decode = await cast.here()

    def memories():
        return {int(path.name) for path in Path("/proc/self/fd").iterdir() if "memfd:kvferry" in target(path)}

    own = memories()
    await aftermath(prefill, decode)
    staging, pool = memories() - own
    for fd in staging, pool:
        assert (stat.S_IMODE(os.fstat(fd).st_mode), os.get_inheritable(fd)) == (0o400, False)
        assert fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
        with pytest.raises(PermissionError):
            mmap.mmap(fd, 4096, mmap.MAP_SHARED, mmap.PROT_WRITE)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can play a second user")
@pytest.mark.parametrize(("name", "found"), [("{}/engine", "PermissionError"), ("@{}", "shut out")])
async def test_another_user_cannot_connect(cast, name, found):
    cast.folder.chmod(0o755)
    prefill = await cast.here(listen=f"ipc://{name.format(cast.folder)}")
    assert found in await cast.process(Host).as_nobody(prefill.address)
    await aftermath(prefill, await cast.here())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can play a second user")
async def test_another_user_is_served_over_tcp_and_never_maps_the_pool(cast):
    prefill, stranger = await cast.here(listen="tcp://127.0.0.1:0"), await cast.apart(Host, listen="tcp://127.0.0.1:0")
    await aftermath(await cast.here(transport="tcp"), stranger)  # it imports what it needs while it still may
    await stranger.become_nobody()
    await aftermath(prefill, stranger)
    assert (await stranger.stats())["peers"][prefill.address] == "tcp"
    assert prefill.stats()["connections_refused"] == 1

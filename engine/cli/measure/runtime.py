"""What a timing depends on besides its case: the code, the libraries and the machine."""

from __future__ import annotations

import hashlib
import os
import platform
import time
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from kvferry.engine.cli.output import note

LIBRARIES = "torch", "triton", "numba", "numpy", "pyzmq", "msgpack", "uvloop", "transformers"
NIXL = "nixl", "nixl-cu12", "nixl-cu13"
_ENVIRONMENT = "OMP_NUM_THREADS", "UCX_NET_DEVICES", "UCX_TLS"
BUSY_SHARE = 0.5
_SAMPLE_S = 0.1
_PACKAGE = Path(__file__).parents[3]


def describe(*, gpus: bool) -> dict[str, str]:
    """Naming the GPUs means importing torch, so that is left to those who use one."""
    facts = {
        "code": code_hash(),
        "python": platform.python_version(),
        **{name: found for name in (*LIBRARIES, *NIXL) if (found := version(name))},
        "linux": platform.release(),
        "cpu": _cpu(),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.0f} GiB",
        "huge pages": huge_pages(),
        "environment": " ".join(f"{name}={os.environ[name]}" for name in _ENVIRONMENT if name in os.environ) or "plain",
    }
    if gpus:
        import torch

        facts["gpus"] = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or "none"
    return facts


def differences(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A library or device that only one of them has played no part in the other's timings."""
    return [
        "kvferry's code has changed" if name == "code" else f"{name} was {then[name]} and is {now[name]}"
        for name in then
        if now.get(name, then[name]) != then[name]
    ]


def warn_if_busy(share: float) -> bool:
    """Other work can make a transfer several times slower, and nothing in its figures would say why."""
    if share > BUSY_SHARE:
        note(f"warning: other work takes {share:.0%} of the CPUs, so these times may be long and uneven")
    return share > BUSY_SHARE


def busy_share() -> float:
    """How much of the cores that this process may use is taken while it sleeps."""
    cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}

    def ticks() -> tuple[int, int]:
        lines = map(str.split, Path("/proc/stat").read_text().splitlines())
        spent = [list(map(int, words[1:9])) for words in lines if words[0] in cores]
        return sum(map(sum, spent)), sum(idle + waiting for _, _, _, idle, waiting, *_ in spent)

    before = ticks()
    time.sleep(_SAMPLE_S)
    whole, idle = (now - then for now, then in zip(ticks(), before, strict=True))
    return 1 - idle / whole if whole else 0.0


def version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def code_hash(root: Path = _PACKAGE) -> str:
    """Of the installed source files, so a checkout and the wheel built from it agree."""
    digest = hashlib.sha256()
    for path in sorted(path for part in ("engine", "kernels", "transport") for path in (root / part).rglob("*.py")):
        digest.update(f"{path.relative_to(root)}\0".encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def huge_pages() -> str:
    """The kernel's policy on transparent huge pages, for private and for shared memory."""

    def chosen(name: str) -> str:
        try:
            return Path("/sys/kernel/mm/transparent_hugepage", name).read_text().partition("[")[2].partition("]")[0]
        except OSError:
            return "unknown"

    return f"private {chosen('enabled')}, shared {chosen('shmem_enabled')}"


def _cpu() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() == "model name"), platform.machine())

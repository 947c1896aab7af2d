"""What `kvferry doctor` looks at and tries."""

from __future__ import annotations

import os
import resource
from collections.abc import Iterator

import torch

from kvferry.engine import CacheSpec
from kvferry.engine.cli.doctor import kernel_check
from kvferry.engine.cli.doctor.report import Check
from kvferry.engine.cli.errors import CommandError
from kvferry.engine.cli.measure import runtime
from kvferry.engine.cli.measure.case import TimingCase
from kvferry.engine.cli.measure.models import TimedModel
from kvferry.engine.cli.measure.timer import CaseTimer
from kvferry.engine.cli.output import format_bytes
from kvferry.engine.cli.processes import WorkerSet, receive_all
from kvferry.engine.layout.sizing import free_bytes

_SPEC = CacheSpec.attention("doctor", layers=1, kv_heads=2, head_dim=64, dtype=torch.bfloat16)
_TOKENS = 40  # two whole blocks and part of a third
_TIMEOUT_S = 600.0

_NUMBA = "install a numba that supports this NumPy and Python; if its cache is at fault, set NUMBA_CACHE_DIR"
_TRITON = "install the triton that this torch requires; on a GPU it needs a C compiler, and TRITON_INTERPRET unset"
_REMEDIES = {
    "shm": "both sides need one user, memfd_create, Unix sockets and a writable TMPDIR; or use transport='tcp'",
    "cuda": "pip install cuda-bindings; the driver must be able to share a GPU's memory as a file descriptor",
    "tcp": "bring the loopback interface up, and let this user listen on it",
    "nixl": "check UCX_TLS and UCX_NET_DEVICES, and raise `ulimit -l`; UCX_LOG_LEVEL=info tells more",
}


def versions() -> dict[str, str | None]:
    facts = runtime.describe(gpus=False)
    names = "kvferry", *runtime.LIBRARIES, "prometheus-client", "matplotlib"
    return {name: runtime.version(name) for name in names} | {
        "nixl": next((facts[name] for name in runtime.NIXL if name in facts), None),
        "python": facts["python"],
        "linux": facts["linux"],
        "cuda": torch.version.cuda,
    }


def devices() -> list[dict[str, str | int]]:
    """Free memory on the CPU is within the container's limit."""
    facts = runtime.describe(gpus=False)
    names = {"cpu": f"{facts['cpu']}, {facts['cores']} cores"} | {
        gpu: torch.cuda.get_device_name(gpu) for gpu in _gpus()
    }
    return [{"device": key, "name": name, "free_bytes": free_bytes(torch.device(key))} for key, name in names.items()]


def limits() -> dict[str, int | None]:
    """None is no limit. A pool in shared memory counts as a file."""
    kinds = {
        "locked_memory_bytes": resource.RLIMIT_MEMLOCK,
        "address_space_bytes": resource.RLIMIT_AS,
        "file_size_bytes": resource.RLIMIT_FSIZE,
        "open_files": resource.RLIMIT_NOFILE,
    }
    soft = {name: resource.getrlimit(kind)[0] for name, kind in kinds.items()}
    return {name: None if limit == resource.RLIM_INFINITY else limit for name, limit in soft.items()}


def run_checks() -> Iterator[Check]:
    """Each runs in other processes, so that a crash in a library is only a failed check."""
    gpus, nixl = _gpus(), any(map(runtime.version, runtime.NIXL))
    with WorkerSet() as workers:
        timer = CaseTimer(workers)
        if (error := timer.load_kernels("cpu")) is not None:  # every transfer would fail, and with the wrong remedy
            yield Check("kernels cpu", "failed", error, _NUMBA)
            yield Check(
                "transports", "skipped", "they are tried with the cpu kernels", "mend those, and run this again"
            )
        else:
            yield (shm := _transfer(timer, "transport shm", _REMEDIES["shm"], "shm"))
            yield _transfer(timer, "transport shm, wrapped", _REMEDIES["shm"], "shm", wrapped=True)
            yield (tcp := _transfer(timer, "transport tcp", _REMEDIES["tcp"], "tcp"))
            if nixl:
                yield _transfer(timer, "transport nixl", _REMEDIES["nixl"], "nixl")
            else:
                yield Check("transport nixl", "skipped", "nixl is not installed", "for RDMA: pip install nixl")
            if "ok" in (shm.status, tcp.status):
                yield from _kernels(timer, "shm" if shm.status == "ok" else "tcp", gpus)
            else:
                yield Check("kernels", "skipped", "they are tried over shm or tcp", "mend one, and run this again")
            for gpu in gpus if torch.version.cuda else ():
                yield _transfer(timer, f"transport cuda, {gpu}", _REMEDIES["cuda"], "cuda", device=gpu)
            for gpu in gpus if nixl else ():
                yield _transfer(timer, f"transport nixl, {gpu}", _REMEDIES["nixl"], "nixl", device=gpu)
    yield from map(against_reference, gpus)


def _kernels(timer: CaseTimer, transport: str, gpus: list[str]) -> Iterator[Check]:
    yield _transfer(timer, "kernels cpu", _NUMBA, transport, kernels="cpu")
    for gpu in gpus:
        yield _transfer(timer, f"kernels triton, {gpu}", _TRITON, transport, device=gpu)
    if not gpus:
        if os.environ.get("TRITON_INTERPRET", "1") == "1":
            yield _transfer(timer, "kernels triton, interpreted", _TRITON, transport, kernels="triton")
        built = torch.version.cuda or torch.version.hip
        remedy = "check the driver and CUDA_VISIBLE_DEVICES" if built else "install a CUDA or ROCm build of torch"
        yield Check("kernels triton, on a GPU", "skipped", "torch finds no GPU", f"for a GPU: {remedy}")


def against_reference(device: str) -> Check:
    name = f"triton against the reference, {device}"
    try:
        with WorkerSet() as workers:
            [size_bytes] = receive_all([workers.start(kernel_check.serve, device, name="kernel check")], _TIMEOUT_S)
    except CommandError as error:
        return Check(name, "failed", " ".join(str(error).split()), _TRITON)
    return Check(name, "ok", f"equal bytes and digests, up to the highest block of {format_bytes(size_bytes)}")


def _transfer(
    timer: CaseTimer,
    name: str,
    remedy: str,
    transport: str,
    *,
    device: str = "cpu",
    kernels: str = "auto",
    wrapped: bool = False,
) -> Check:
    case = TimingCase(
        "transfer", _SPEC.model, _TOKENS, device, transport, block_tokens=16, wrapped=wrapped, readback=True
    )
    result = timer.measure(case, TimedModel(_SPEC.model, _SPEC, _SPEC.layers, {}), 1, kernels=kernels)
    if result.error is not None:
        return Check(name, "failed", result.error, remedy)
    return Check(
        name, "ok", f"{format_bytes(result.moved_bytes or 0)} crossed between two processes, and arrived exact"
    )


def _gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]

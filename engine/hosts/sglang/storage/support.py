"""The features of SGLang that the storage back end refuses at start-up, beyond those that every back end does."""

from __future__ import annotations

from typing import Any

from kvferry.engine.hosts.sglang.support import unsupported


def check_storage(arguments: Any) -> None:
    """Raises ValueError for resolved server arguments under which a stored page could be wrong, or never found."""
    refused = unsupported(arguments)
    if arguments.disaggregation_mode == "decode":
        refused.append("a decode instance, whose KV other instances computed (--disaggregation-mode)")
    if arguments.hicache_host_memory_mode == "buffer_only":
        refused.append("host memory that is only a buffer (--hicache-host-memory-mode)")
    if refused:
        raise ValueError(f"kvferry's storage does not support {'; '.join(refused)}")

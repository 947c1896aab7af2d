"""The releases and features of SGLang that kvferry understands. It refuses the others at start-up, by name."""

from __future__ import annotations

import os
from typing import Any

RELEASES = ("1.0.1",)
OPT_IN = "KVFERRY_ALLOW_UNTESTED_SGLANG"

# Each argument must keep this value.
_FIXED: dict[str, tuple[object, str]] = {
    "pp_size": (1, "pipeline parallelism"),
    "dcp_size": (1, "context parallelism"),
    "attn_cp_size": (1, "context parallelism"),
    "enable_prefill_cp": (False, "context parallelism"),
    "enable_kv_cache_sharding": (False, "KV sharding"),
    "enable_unified_memory": (False, "unified memory, which moves pages while they are in use"),
    "enable_page_major_kv_layout": (False, "the page-major layout"),
    "enable_hisparse": (False, "HiSparse"),
    "speculative_algorithm": (None, "speculative decoding"),
    "dllm_algorithm": (None, "diffusion models, in which a token's KV depends on later tokens"),
    "enable_lora": (False, "LoRA, since SGLang's keys don't name an adapter's weights"),
    "modelopt_quant": (None, "quantizing with ModelOpt at start-up"),
    "modelopt_checkpoint_restore_path": (None, "restoring another state over the checkpoint"),
    "forward_hooks": ([], "forward hooks, which can change the KV"),
    "enable_pd_role_switch": (False, "switching roles"),
    "language_only": (False, "encoder disaggregation"),
    "enable_unified_cache_external_linker": (False, "an external cache linker"),
    "enable_lmcache": (False, "another radix cache"),
    "enable_flexkv": (False, "another radix cache"),
    "radix_cache_backend": (None, "another radix cache"),
    "disaggregation_decode_host_receive_threshold": (1, "receiving into host memory"),
    "disaggregation_decode_allocation_policy": ("early", "late allocation"),
    "disaggregation_enable_kv_checksum": (False, "SGLang's checksum, which its own checks replace"),
}


def check_release(version: str) -> None:
    """Digests prove that bytes arrived, not that another release lays them out or frees them in the same way."""
    if version.partition("+")[0] not in RELEASES and os.environ.get(OPT_IN) != "1":
        raise RuntimeError(
            f"kvferry supports SGLang {', '.join(RELEASES)}, and this is {version}. Set {OPT_IN}=1 to try it anyway."
        )


def unsupported(arguments: Any) -> list[str]:
    """The features among these resolved server arguments that no back end supports."""
    refused = [
        f"{feature} (--{name.replace('_', '-')})"
        for name, (fixed, feature) in _FIXED.items()
        if getattr(arguments, name) not in (fixed, None)
    ]
    if arguments.device not in ("cpu", "cuda"):
        refused.append(f"the device {arguments.device!r} (--device)")
    return refused


def check_transfers(arguments: Any, replicas: int) -> None:
    """Raises ValueError for resolved server arguments under which KV could not be transferred and verified."""
    if (mode := arguments.disaggregation_mode) not in ("prefill", "decode"):
        raise ValueError("the transfer back end kvferry needs --disaggregation-mode prefill or decode")
    refused = unsupported(arguments)
    if mode == "prefill" and replicas > 1 and arguments.load_balance_method != "follow_bootstrap_room":
        refused.append("prefill replicas that don't follow the bootstrap room (--load-balance-method)")
    if mode == "decode" and arguments.hicache_storage_backend is not None:
        refused.append("storage on a decode instance, whose pages nobody verifies (--hicache-storage-backend)")
    if refused:
        raise ValueError(f"kvferry does not support {'; '.join(refused)}")

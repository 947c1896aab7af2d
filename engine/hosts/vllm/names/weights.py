"""The models whose weights a vLLM worker holds."""

from __future__ import annotations

from typing import Any

import torch

from kvferry.engine.hosts.common.weights import RankDigest, digest_models


def models_of(worker: Any) -> list[torch.nn.Module]:
    """A draft model's layers are in the KV cache too."""
    draft = worker.get_draft_model() if worker.vllm_config.speculative_config else None
    return [worker.get_model()] if draft is None else [worker.get_model(), draft]


def digest_rank(worker: Any) -> RankDigest:
    """Runs in the worker."""
    return digest_models(models_of(worker), experts_move=worker.vllm_config.parallel_config.enable_eplb)

"""A worker process that times a model's prefill through transformers."""

from __future__ import annotations

import time
from typing import Any

import torch

from kvferry.engine.cli.errors import CommandError
from kvferry.engine.cli.measure.rank import idle_rss_bytes
from kvferry.engine.cli.processes import MessagePipe

_ENOUGH_RUNS = 3
_ENOUGH_S = 30.0  # a prefill can take minutes, and one that long hardly varies


def serve(pipe: MessagePipe, weights: str, dtype: str, device: str) -> None:
    """Answer each [tokens, repeats] with the seconds of each run."""
    try:
        import transformers

        library: Any = transformers.logging
        library.set_verbosity_error()
        library.disable_progress_bar()
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=dtype, trust_remote_code=False)
        model.to(device).eval()
    except Exception as error:  # the hub, its HTTP client and the file formats share no narrower class
        raise CommandError(f"can't load {weights}: {error}") from None
    while True:
        tokens, repeats = pipe.receive()
        try:
            _prefill_s(model, tokens)  # to warm up
            times_s: list[float] = []
            while len(times_s) < repeats and (len(times_s) < _ENOUGH_RUNS or sum(times_s) < _ENOUGH_S):
                times_s.append(_prefill_s(model, tokens))
        except Exception as error:
            raise CommandError(f"the model can't prefill {tokens:,} tokens: {error!r}") from None
        pipe.send([times_s, idle_rss_bytes()])


@torch.inference_mode()
def _prefill_s(model: Any, tokens: int) -> float:
    """A whole forward pass that fills a new cache. The tokens are random, so that a mixture's experts all get some."""
    ids = torch.randint(model.get_input_embeddings().weight.shape[0], (1, tokens)).to(model.device)
    start_s = time.monotonic()
    output = model(input_ids=ids, use_cache=True, logits_to_keep=1)
    output.logits[0, -1].argmax().item()  # waits for the device
    return time.monotonic() - start_s  # before `output` and its cache are freed

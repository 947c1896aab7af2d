"""The demo's use of transformers: loading, tokenizing, and the single-process run that answers are checked against."""

from __future__ import annotations

import hashlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from kvferry.engine import CacheSpec
from kvferry.engine.cli.errors import UsageError

_OLDEST = (5, 27)


def load_model(name: str, *, download: bool) -> Any:
    """In float32: at lower precision, how a prompt is cut into chunks can change the most likely token."""
    with _explained(name, progress=download):
        config = transformers.AutoConfig.from_pretrained(name, local_files_only=not download, trust_remote_code=False)
        CacheSpec.from_hf_config(config, model=name)  # refuse an unknown model before downloading its weights
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, local_files_only=not download, trust_remote_code=False
        )
    # Plain greedy decoding, whatever sampling or penalties the checkpoint asks for.
    stop = model.generation_config.eos_token_id
    stop = [stop] if isinstance(stop, int) else stop or []
    model.generation_config = transformers.GenerationConfig.from_dict({"eos_token_id": stop or None})
    return model


class SingleProcess:
    """The model as it runs without kvferry."""

    def __init__(self, name: str) -> None:
        self._model = load_model(name, download=True)
        with _explained(name, progress=True):
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    def revision(self) -> str:
        """A digest of the config and the weights, which a folder or a hub name may change from run to run."""
        digest = hashlib.sha256(self._model.config.to_json_string().encode())
        for weight in self._model.state_dict().values():
            digest.update(weight.reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()[:16]

    def encode(self, prompt: str, max_new_tokens: int) -> list[int]:
        if self._tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            tokens = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        else:
            tokens = self._tokenizer.encode(prompt)
        if not tokens:
            raise UsageError(
                "a prompt has no tokens: " + ("the model lacks its tokenizer" if prompt else "it is empty")
            )
        limit = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        if limit and len(tokens) + max_new_tokens > limit:
            raise UsageError(f"{len(tokens)} prompt tokens and {max_new_tokens} new ones exceed the model's {limit}")
        return list(tokens)

    def answer(self, tokens: list[int], max_new_tokens: int) -> list[int]:
        ids = torch.tensor([tokens])
        output = self._model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens)
        return list(output[0, len(tokens) :].tolist())

    def text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True)).strip()


@contextmanager
def _explained(name: str, *, progress: bool) -> Iterator[None]:
    """Keep transformers quiet, and give any failure to load as one line with a remedy."""
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise UsageError(f"transformers {transformers.__version__} is too old: pip install 'transformers>=5.27,<6'")
    library: Any = transformers.logging
    library.set_verbosity_error()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not (progress and sys.stderr.isatty()):
        library.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub, its HTTP client and the file formats share no narrower class
        cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        if Path(name).exists():
            remedy = "Give --model a folder with the config, weights and tokenizer of a supported model"
        else:
            remedy = "Check the name and the network, or give --model a local folder"
        raise UsageError(f"can't load {name}: {cause}. {remedy}.") from None

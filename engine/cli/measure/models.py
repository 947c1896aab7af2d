"""The models to time, from what the user names."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvferry.engine import CacheSpec, Shard
from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.measure.case import TimingCase
from kvferry.engine.cli.measure.table import ModelProfile
from kvferry.engine.cli.output import format_bytes
from kvferry.engine.layout.buffers import dtype_name
from kvferry.engine.layout.hf.fields import MAX_ENTRIES, Fields, as_dtype
from kvferry.engine.layout.hf.reader import read_layout

# Some 40 times those of the largest models, and small enough that planning their transfer takes seconds.
_MAX_HEADS = 1 << 20
_MAX_ROW_BYTES = 256 << 20
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class TimedModel(NamedTuple):
    name: str
    spec: CacheSpec
    layers: int
    config: Mapping[str, Any]
    """Empty for a saved spec."""
    weights: str | None = None
    """What transformers loads, in `dtype`, to recompute a prompt."""
    dtype: str | None = None

    def profile(self) -> ModelProfile:
        spec = self.spec
        rows = [(group, sum(b.row_bytes for b in spec.buffers if b.group == group.name)) for group in spec.groups]
        recomputed = json.dumps([self.config, self.dtype], sort_keys=True).encode()
        return ModelProfile(
            spec.fingerprint,
            spec.bytes_per_token,
            sum(row_bytes for group, row_bytes in rows if group.kind == "state"),
            [[group.tokens, row_bytes] for group, row_bytes in rows if group.rules.slides],
            None if self.weights is None else hashlib.sha256(recomputed).hexdigest(),
        )

    def shards(self, case: TimingCase) -> tuple[list[Shard], list[Shard]]:
        """The prefill ranks and the decode ranks."""
        return case.prefill.shards(self.layers), case.decode.shards(self.layers)


def default(dtype: str | None, kv_dtype: str | None) -> TimedModel:
    """Llama-3-8B's geometry: 128 KiB a token in bfloat16."""
    config = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    return from_config("llama-3-8b", {"model_type": "llama", **config}, dtype, kv_dtype)


def find(text: str, dtype: str | None, kv_dtype: str | None) -> TimedModel:
    """What `from_file` takes or, if there is no such file, a name on the Hugging Face hub."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - pathlib raises for an unknown user
    if os.path.lexists(path) or not _HUB_NAME.fullmatch(text) or path.suffix.lower() == ".json":
        return from_file(path, dtype, kv_dtype)
    if find_spec("huggingface_hub") is None:
        raise UsageError(f"{text} does not exist here. If it is a hub name: pip install huggingface_hub")
    from huggingface_hub import hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        config = Fields.load(hf_hub_download(text, "config.json")).values
    except Exception as error:  # the hub and its HTTP client share no narrower class
        cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        raise UsageError(
            f"{text} does not exist here, and the hub does not give it: {cause}. "
            "Check the name and the network; a gated model needs HF_TOKEN."
        ) from None
    return from_config(text.rpartition("/")[2], config, dtype, kv_dtype)


def from_file(path: Path, dtype: str | None, kv_dtype: str | None) -> TimedModel:
    """A config.json, its folder, or a saved spec. A model is named after the file, or a config.json's folder."""
    place = path.absolute()
    try:
        data = Fields.load(path).values
        if "buffers" not in data or "groups" not in data:
            return from_config(_name(place), data, dtype, kv_dtype)
        if dtype or kv_dtype:
            raise ValueError("--dtype and --kv-dtype apply to a model's config: a saved spec gives each buffer's dtype")
        spec = _plausible(CacheSpec.from_dict(data))
    except (ValueError, OSError) as error:
        raise UsageError(str(error) if place.name in str(error) else f"{path}: {error}") from None
    return TimedModel(spec.model, spec, spec.layers, {})


def from_config(
    name: str, config: Mapping[str, Any], dtype: str | None, kv_dtype: str | None, *, draft_layers: bool = False
) -> TimedModel:
    try:
        layout = read_layout(config, dtype, kv_dtype, draft_layers=draft_layers)
        return TimedModel(name, _plausible(CacheSpec(name, layout.buffers, layout.groups)), layout.layers, config)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def _plausible(spec: CacheSpec) -> CacheSpec:
    widest = max(spec.buffers, key=lambda buffer: buffer.row_bytes)
    if widest.row_bytes > _MAX_ROW_BYTES:
        raise ValueError(
            f"a row of buffer {widest.name!r:.80} would have {widest.heads:,} heads of {widest.width:,} values, "
            f"and a row has at most {format_bytes(_MAX_ROW_BYTES)}: check the sizes"
        )
    if (heads := sum(buffer.heads for buffer in spec.buffers)) > _MAX_HEADS:
        raise ValueError(f"its buffers have {heads:,} heads in all, and the most is {_MAX_HEADS:,}: check the sizes")
    if spec.layers > MAX_ENTRIES:
        raise ValueError(f"it has {spec.layers:,} layers, and the most is {MAX_ENTRIES:,}")
    return spec


def gather(
    configs: Sequence[str], prefills: Sequence[str], dtype: str | None, kv_dtype: str | None
) -> list[TimedModel]:
    """Each of `prefills` joins the config that describes it, or else is one more model."""
    models = [find(text, dtype, kv_dtype) for text in configs]
    for weights in dict.fromkeys(prefills):
        loaded = _with_weights(weights, dtype, kv_dtype)
        match = next((n for n, model in enumerate(models) if not model.weights and _describes(model, loaded)), None)
        if match is None:
            models.append(loaded)
        else:
            models[match] = loaded._replace(name=models[match].name, spec=models[match].spec)
    by_name: dict[str, TimedModel] = {}
    for model in models:
        known = by_name.setdefault(model.name, model)
        if known.spec != model.spec or (model.weights and known is not model):
            raise UsageError(f"two different models are named {model.name!r}: rename one's file or folder")
    return list(by_name.values())


def check(models: Iterable[TimedModel], cases: Iterable[TimingCase]) -> None:
    """Refuse at once what no worker could run."""
    by_name = {model.name: model for model in models}
    for case in cases:
        by_name[case.model].shards(case)
        if case.transport == "cuda" and case.device == "cpu":
            raise UsageError("--transport cuda joins two GPUs, so it needs --device cuda")
        require_device(case.device)


def require_device(device: str) -> None:
    if device != "cpu" and (torch.device(device).index or 0) >= (gpus := torch.cuda.device_count()):
        raise UsageError(f"--device is {device}, but torch finds {gpus or 'no'} GPU{'s' * (gpus > 1)}")


def _name(place: Path) -> str:
    if not place.is_dir() and place.name != "config.json":
        return place.stem
    folder = (place if place.is_dir() else place.parent).resolve()
    if folder.parent.name == "snapshots":  # the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return folder.parents[1].name.rpartition("--")[2] or folder.name
    return folder.name or "model"


def _with_weights(weights: str, dtype: str | None, kv_dtype: str | None) -> TimedModel:
    if find_spec("transformers") is None:
        raise UsageError("--prefill needs transformers: pip install 'transformers>=5.27,<6' (kvferry's `demo` extra)")
    if (folder := Path(os.path.expanduser(weights))).is_dir():  # noqa: PTH111 - pathlib raises for an unknown user
        weights, model = str(folder), from_file(folder, dtype, kv_dtype)
    elif folder.exists():
        raise UsageError(f"--prefill takes a folder with a model's weights, or a hub name, and {weights} is a file")
    elif not _HUB_NAME.fullmatch(weights):
        raise UsageError(f"--prefill {weights} does not exist: give a folder with a model's weights, or a hub name")
    else:
        model = find(weights, dtype, kv_dtype)
    fields = Fields(model.config)
    named = fields.section("text_config").dtype("dtype", "torch_dtype") or fields.dtype("dtype", "torch_dtype")
    chosen = named if dtype in (None, "auto") else as_dtype("dtype", dtype)
    return model._replace(weights=weights, dtype=dtype_name(chosen or torch.bfloat16))


def _describes(model: TimedModel, loaded: TimedModel) -> bool:
    """Equal caches are not enough: Mistral and Mixtral share one, and differ in what a prefill costs."""
    ours, theirs = model.config, loaded.config
    sizes = [name for name, value in ours.items() if name == "model_type" or type(value) is int]
    alike = all(theirs.get(name, ours[name]) == ours[name] for name in sizes if not name.endswith("_token_id"))
    return alike and (model.spec.buffers, model.spec.groups) == (loaded.spec.buffers, loaded.spec.groups)

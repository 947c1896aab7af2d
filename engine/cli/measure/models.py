"""The models to time, from what the user names."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvferry.engine.cli.errors import UsageError
from kvferry.engine.cli.measure.case import Case
from kvferry.engine.layout.hf.fields import Fields
from kvferry.engine.layout.hf.reader import read_layout
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.spec import CacheSpec


class Model(NamedTuple):
    name: str
    spec: CacheSpec
    layers: int
    weights: str | None = None
    """What transformers loads to recompute a prompt."""
    dtype: str | None = None

    def shards(self, case: Case) -> tuple[list[Shard], list[Shard]]:
        """The prefill ranks and the decode ranks."""
        return case.prefill.shards(self.layers), case.decode.shards(self.layers)


def default(dtype: str | None, kv_dtype: str | None) -> Model:
    """Llama-3-8B's geometry: 128 KiB a token in bfloat16."""
    config = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    return from_config("llama-3-8b", {"model_type": "llama", **config}, dtype, kv_dtype)


def from_file(path: str, dtype: str | None, kv_dtype: str | None) -> Model:
    """A config.json, its folder, or a saved spec. A model is named after the file, or a config.json's folder."""
    place = Path(path).expanduser().absolute()
    try:
        data = Fields.load(path).values
        if "buffers" not in data or "groups" not in data:
            return from_config(_name(place), data, dtype, kv_dtype)
        if dtype or kv_dtype:
            raise ValueError("--dtype and --kv-dtype apply to a model's config: a saved spec gives each buffer's dtype")
        spec = CacheSpec.from_dict(data)
    except (ValueError, OSError) as error:
        raise UsageError(str(error) if place.name in str(error) else f"{path}: {error}") from None
    return Model(spec.model, spec, spec.layers)


def from_config(name: str, config: Any, dtype: str | None, kv_dtype: str | None) -> Model:
    try:
        layout = read_layout(config, dtype, kv_dtype)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
    return Model(name, CacheSpec(name, layout.buffers, layout.groups), layout.layers)


def check(models: Iterable[Model], cases: Iterable[Case]) -> None:
    """Refuse at once what no worker could run."""
    by_name = {model.name: model for model in models}
    for case in cases:
        by_name[case.model].shards(case)
        if case.device != "cpu" and (torch.device(case.device).index or 0) >= (gpus := torch.cuda.device_count()):
            raise UsageError(f"--device is {case.device}, but torch finds {gpus or 'no'} GPU{'s' * (gpus > 1)}")


def _name(place: Path) -> str:
    if place.is_dir():
        return place.resolve().name
    return (place.parent.resolve().name or place.stem) if place.name == "config.json" else place.stem

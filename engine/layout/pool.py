"""One rank's paged KV memory: a strided view of each buffer that it holds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, Self

import torch

from kvferry.engine.layout import sizing
from kvferry.engine.layout.aliasing import find_sharing
from kvferry.engine.layout.buffers import Buffer
from kvferry.engine.layout.checks import as_float, as_limit
from kvferry.engine.layout.geometry import Geometry, Place
from kvferry.engine.layout.ownership import Ownership
from kvferry.engine.layout.pointers import AddressSpace
from kvferry.engine.layout.shard import Shard
from kvferry.engine.layout.sizing import PerGroup
from kvferry.engine.layout.skipped import SkippedRows
from kvferry.engine.layout.spec import CacheSpec
from kvferry.transport.memory import SharedMemory

_WHOLE = Shard()
_NO_LIMIT = 1 << 48
_VIEW_ALIGN_BYTES = 256

next_stamp = itertools.count(1).__next__
"""Orders the making of extents against changes of weights, within one process."""


class PoolTooLarge(ValueError, MemoryError):
    """More memory was asked for than is free."""


@dataclass(eq=False)
class Epoch:
    """The time from one clearing of a pool's cache, or change of its weights, to the next."""

    over: bool = False


class KVPool:
    """Paged KV memory. Make one with `allocate`, `wrap` or `from_pointers`.

    `views[name]` is indexed [block, row, head, width], with this rank's heads only.
    """

    def __init__(
        self,
        spec: CacheSpec,
        shard: Shard,
        views: Mapping[str, torch.Tensor],
        rows: Mapping[str, int],
        counts: Mapping[str, int],
        memory: SharedMemory | None = None,
        parts: Mapping[str, int] | None = None,
    ) -> None:
        self.spec = spec
        self.shard = shard
        self.views = MappingProxyType(dict(views))
        self.device = next(iter(views.values())).device
        self.memory = memory
        self.block_rows = dict(rows)
        self.block_counts = dict(counts)
        self.block_parts = {group.name: 1 for group in spec.groups} | dict(parts or {})
        self.overlapping_groups, self.block_spaces = find_sharing(spec, views, self.block_parts)
        self.held_groups = tuple(
            g for g in spec.groups if any(b.group == g.name and b.name in views for b in spec.buffers)
        )
        places, bounds = {}, {}
        for index, buffer in enumerate(spec.buffers):
            if (view := views.get(buffer.name)) is not None:
                block, row, head, item = (stride * view.element_size() for stride in view.stride())
                places[index] = Place(view.data_ptr(), block, row, head, item, view.shape[1], view.shape[0])
                storage = view.untyped_storage()
                bounds[index] = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        self.geometry = Geometry(spec, shard, places, bounds, owner=[view.detach() for view in views.values()])
        last_views = {buffer.group: views[buffer.name] for buffer in spec.buffers if buffer.name in views}
        self.skipped = {g.name: SkippedRows(last_views[g.name]) for g in self.held_groups if g.rules.slides}
        self.epoch = Epoch()
        self.weights_stamp = 0
        self.epoch_listeners: list[Callable[[], None]] = []
        shared = memory is not None or any(
            view.is_cpu and view.untyped_storage().is_shared() for view in views.values()
        )
        self._ownership = Ownership() if shared else None

    @classmethod
    def allocate(
        cls,
        spec: CacheSpec,
        num_blocks: PerGroup | None = None,
        block_tokens: PerGroup = sizing.DEFAULT_BLOCK_TOKENS,
        *,
        shard: Shard = _WHOLE,
        layout: Literal["NHD", "HND"] = "NHD",
        device: torch.device | str = "cpu",
        max_tokens: int | None = None,
        max_bytes: int | None = None,
        free_memory_fraction: float | None = None,
        agree: Callable[[int], int] | None = None,
    ) -> Self:
        """A zeroed pool, as large as the smallest of the given limits allows.

        On the CPU it is shared memory, from which a local receiver copies directly. With
        `agree=group.minimum`, every rank of a group gets the size that the smallest can afford.
        """
        if layout not in ("NHD", "HND"):
            raise ValueError(f"layout must be 'NHD' or 'HND', not {layout!r}")
        device = _usable(torch.device(device))
        buffers = _held(spec, shard)
        rows = sizing.block_rows(spec, block_tokens)
        sizer = sizing.Sizer(spec, shard, rows, num_blocks)
        if sizer.unsized and max_tokens is None and max_bytes is None and free_memory_fraction is None:
            sizes = "num_blocks, max_tokens, max_bytes or free_memory_fraction"
            raise ValueError(f"the groups {sizer.unsized} have no size; size them with {sizes}")
        free = sizing.free_bytes(device)
        tokens = _NO_LIMIT if max_tokens is None else as_limit("max_tokens", max_tokens)
        if max_bytes is not None:
            tokens = sizer.tokens_within(as_limit("max_bytes", max_bytes), tokens)
        if free_memory_fraction is not None:
            if not 0 < (fraction := as_float("free_memory_fraction", free_memory_fraction)) <= 1:
                raise ValueError(f"free_memory_fraction must be above 0 and at most 1, not {fraction}")
            tokens = sizer.tokens_within(int(free * fraction), tokens)
        if agree is not None:
            tokens = as_limit("the result of `agree`", agree(tokens), 0)
        counts = sizer.blocks(tokens)
        if not tokens or not all(counts.values()):
            raise ValueError(f"these limits allow {tokens:,} tokens, too few for one block of each group: {counts}")
        if (size := sizer.size_bytes(tokens)) > free:
            raise PoolTooLarge(
                f"the pool needs {size:,} bytes ({size / 2**30:.1f} GiB), "
                f"but {device} has {free:,} bytes ({free / 2**30:.1f} GiB) free"
            )
        shapes = {b: (counts[b.group], rows[b.group], len(shard.heads(b)), b.width) for b in buffers}
        views, memory = _lay_out(shapes, layout, device)
        return cls(spec, shard, views, rows, counts, memory)

    @classmethod
    def wrap(
        cls,
        spec: CacheSpec,
        views: Mapping[str, torch.Tensor],
        *,
        shard: Shard = _WHOLE,
        block_tokens: PerGroup | None = None,
        num_blocks: PerGroup | None = None,
        block_parts: PerGroup | None = None,
    ) -> Self:
        """The host's own tensors, in any memory order. Nothing is copied.

        `block_tokens` and `num_blocks` matter only for groups of which this pipeline stage holds no
        buffer: its `PrefixCache` tracks them too, to stay in step with the other stages.

        Groups may lie in the same memory, block for block. If a back end splits each of those blocks,
        `block_parts` says how many of a group's own blocks make one.
        """
        buffers = _held(spec, shard)
        names = {buffer.name for buffer in buffers}
        if missing := sorted(names - set(views)):
            raise ValueError(f"no view was given for {missing}")
        if extra := sorted(set(views) - names):
            raise ValueError(f"this shard holds no buffers named {extra}")
        sizes: dict[str, tuple[int, ...]] = {}
        for buffer in buffers:
            view = views[buffer.name]
            _check_view(buffer, view, spec, shard)
            if view.device != _usable(views[buffers[0].name].device):
                raise ValueError(f"view {buffer.name!r} is on {view.device}, unlike view {buffers[0].name!r}")
            if sizes.setdefault(buffer.group, tuple(view.shape[:2])) != view.shape[:2]:
                raise ValueError(
                    f"view {buffer.name!r} has [blocks, rows] of {tuple(view.shape[:2])}, "
                    f"but others in group {buffer.group!r} have {sizes[buffer.group]}"
                )
        held_rows = {name: size[1] for name, size in sizes.items()}
        largest = max(rows * spec.group(name).row_tokens for name, rows in held_rows.items())
        rows = sizing.block_rows(spec, largest if block_tokens is None else block_tokens) | held_rows
        counts = dict.fromkeys(rows, max(size[0] for size in sizes.values()))
        counts |= sizing.per_group("num_blocks", num_blocks, spec) | {name: size[0] for name, size in sizes.items()}
        return cls(spec, shard, views, rows, counts, parts=sizing.per_group("block_parts", block_parts, spec))

    @classmethod
    def from_pointers(
        cls,
        spec: CacheSpec,
        pointers: Mapping[str, int],
        num_blocks: PerGroup,
        block_tokens: PerGroup = sizing.DEFAULT_BLOCK_TOKENS,
        *,
        shard: Shard = _WHOLE,
        strides: Mapping[str, Sequence[int]] | None = None,
        device: torch.device | str = "cpu",
    ) -> Self:
        """The host's memory, by the address of each buffer. It must stay allocated for as long as the pool is used.

        A buffer is [block, row, head, width] without gaps, unless `strides` gives the bytes between two of its
        blocks, rows and heads.
        """
        buffers, strides = _held(spec, shard), strides or {}
        names = {buffer.name for buffer in buffers}
        if missing := sorted(names - set(pointers)):
            raise ValueError(f"no pointer was given for {missing}")
        if extra := sorted({*pointers, *strides} - names):
            raise ValueError(f"this shard holds no buffers named {extra}")
        rows, counts = sizing.block_rows(spec, block_tokens), sizing.per_group("num_blocks", num_blocks, spec)
        if unsized := sorted({buffer.group for buffer in buffers} - set(counts)):
            raise ValueError(f"num_blocks has no number for the groups {unsized}")
        memory, views = AddressSpace(_usable(torch.device(device))), {}
        for buffer in buffers:
            shape = counts[buffer.group], rows[buffer.group], len(shard.heads(buffer))
            views[buffer.name] = memory.view(buffer, pointers[buffer.name], shape, strides.get(buffer.name))
        return cls.wrap(spec, views, shard=shard, block_tokens=block_tokens, num_blocks=num_blocks)

    @property
    def num_blocks(self) -> Any:
        """An int, or a dict by group if the spec has several."""
        return self.by_group(self.block_counts)

    @property
    def block_tokens(self) -> Any:
        """An int, or a dict by group if the spec has several."""
        return self.by_group({g.name: self.block_rows[g.name] * g.row_tokens for g in self.spec.groups})

    @property
    def nbytes(self) -> int:
        """The bytes that the views cover."""
        return sum(view.numel() * view.element_size() for view in self.views.values())

    def new_epoch(self, spec: CacheSpec | None = None) -> None:
        """Disown all KV that the pool holds or is receiving. `spec` names the weights that fill it from now on."""
        if spec is not None:
            self.spec, self.weights_stamp = spec, next_stamp()
        self.epoch.over = True
        self.epoch = Epoch()
        for listener in list(self.epoch_listeners):
            listener()

    def claim(self) -> None:
        """Call before filling blocks or trusting a cache. Raises RuntimeError if that is another process's right."""
        if self._ownership is not None and self._ownership.claim():
            self.new_epoch()  # the last owner may have changed any block since the fork

    def by_group(self, values: Mapping[str, Any]) -> Any:
        return dict(values) if len(values) > 1 else next(iter(values.values()))

    def __repr__(self) -> str:
        return f"<KVPool of {self.spec.model!r}: {self.num_blocks} blocks, {self.nbytes:,} bytes on {self.device}>"


def _usable(device: torch.device) -> torch.device:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"a pool lives on 'cpu' or 'cuda', not {device.type!r}")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("the pool's device is 'cuda', but torch finds no GPU")
    return device


def _held(spec: CacheSpec, shard: Shard) -> list[Buffer]:
    buffers = shard.buffers(spec)
    if not buffers:
        raise ValueError(f"{shard} holds no buffer of a model with {spec.layers} layers")
    return buffers


def _check_view(buffer: Buffer, view: torch.Tensor, spec: CacheSpec, shard: Shard) -> None:
    if not isinstance(view, torch.Tensor):
        raise ValueError(f"view {buffer.name!r} must be a tensor, not {type(view).__name__}")
    if view.dtype != buffer.dtype:
        raise ValueError(f"view {buffer.name!r} is {view.dtype}, but the spec says {buffer.dtype}")
    heads = len(shard.heads(buffer))
    one_row = spec.group(buffer.group).rules.rewritten
    if view.shape[2:] != (heads, buffer.width) or not view.numel() or (one_row and view.shape[1] != 1):
        wanted = f"[blocks, {1 if one_row else 'rows'}, {heads}, {buffer.width}]"
        raise ValueError(f"view {buffer.name!r} has shape {list(view.shape)}, but this shard needs {wanted}")


def _lay_out(
    shapes: Mapping[Buffer, tuple[int, int, int, int]], layout: str, device: torch.device
) -> tuple[dict[str, torch.Tensor], SharedMemory | None]:
    """Carve every view from one allocation."""
    spans, size = {}, 0
    for buffer, (blocks, rows, heads, _) in shapes.items():
        spans[buffer] = slice(size, size + blocks * rows * heads * buffer.head_bytes)
        size = spans[buffer].stop + -spans[buffer].stop % _VIEW_ALIGN_BYTES
    memory = None
    if device.type == "cpu":
        memory = SharedMemory.create(size, "kvferry-pool")
        memory.commit(size)
        raw = torch.from_numpy(memory.array)
    else:
        raw = torch.zeros(size, dtype=torch.uint8, device=device)
    views = {}
    for buffer, (blocks, rows, heads, width) in shapes.items():
        flat = raw[spans[buffer]].view(buffer.dtype)
        nhd = layout == "NHD"
        views[buffer.name] = flat.view(shapes[buffer]) if nhd else flat.view(blocks, heads, rows, width).transpose(1, 2)
    return views, memory

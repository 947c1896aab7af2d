"""Stand-ins for SGLang's pools, with the shapes that it gives them, and a rank that uses them as its cache does."""

import hashlib
from types import SimpleNamespace

import torch

from kvferry.engine import Shard
from kvferry.engine.hosts.sglang.layout import Layout
from kvferry.engine.hosts.sglang.storage.pages import Pages
from kvferry.engine.hosts.sglang.storage.pools import read_pools
from kvferry.engine.hosts.sglang.storage.settings import StorageSettings

LAYERS, PAGES, WIDTH = 3, 24, 8
LAYOUTS = "layer_first", "page_first", "page_first_direct"


def named(kind, **fields):
    return type(kind, (SimpleNamespace,), {})(**fields)


def chain(*names):
    """A key for each page, which depends on the pages before it."""
    return [hashlib.sha256(repr(names[: count + 1]).encode()).hexdigest() for count in range(len(names))]


class Cache:
    """One rank's device pool, and its host pool, which is full of noise."""

    def __init__(self, layout="page_first", *, latent=False, rank=0, ranks=1, heads=4, page=32, dtype=torch.float16):
        self.latent, self.heads, self.page = latent, heads, page
        own = 1 if latent else max(1, heads // ranks)
        roles, page_bytes = 1 if latent else 2, page * own * WIDTH * dtype.itemsize
        count = roles * LAYERS
        device = named(
            "MLATokenToKVPool" if latent else "MHATokenToKVPool",
            get_contiguous_buf_infos=lambda: ([64] * count, [page_bytes] * count, [page_bytes] * count),
            kv_cache_layout="nhd",
            page_size=page,
            layer_num=LAYERS,
            dtype=dtype,
            **dict.fromkeys(("head_dim", "v_head_dim", "kv_cache_dim"), WIDTH),
        )
        self.layout = Layout(device, SimpleNamespace(get_total_num_kv_heads=lambda: heads), Shard(rank, ranks))
        shapes = {"layer_first": (LAYERS, PAGES * page), "page_first": (PAGES * page, LAYERS)}
        shape = (roles, *shapes.get(layout, (PAGES, LAYERS, page)), own, WIDTH * dtype.itemsize)
        self.bytes = torch.randint(256, shape, dtype=torch.uint8)
        stored = self.bytes if dtype.itemsize == 1 else self.bytes.view(dtype)
        self.host = named(
            "MLATokenToKVPoolHost" if latent else "MHATokenToKVPoolHost",
            kv_buffer=stored[0] if latent else stored,
            layout=layout,
            page_size=page,
            page_num=PAGES,
            storage_format_tag=None,
        )

    def pool(self, weights="first", **numerics):
        return read_pools({"kv": self.host}, self.layout, weights, numerics)["kv"]

    def open(self, settings, weights="first", **numerics):
        return Pages(self.pool(weights, **numerics), StorageSettings.read(settings))

    def slots(self, pages):
        return torch.tensor([page * self.page + row for page in pages for row in range(self.page)])

    def read(self, pages):
        """[slot, role, layer, head, byte], by plain indexing."""

        def row(slot):
            if self.host.layout == "layer_first":
                return self.bytes[:, :, slot]
            if self.host.layout == "page_first":
                return self.bytes[:, slot]
            return self.bytes[:, slot // self.page, :, slot % self.page]

        return torch.stack([row(slot) for slot in self.slots(pages).tolist()])

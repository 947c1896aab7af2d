"""A plugin for the SGLang servers of the storage tests. A file in the folder SGLANG_TEST_SWITCHES turns a guard off.

| File | Effect while it exists |
|---|---|
| `unchecked` | Loads compare nothing. |
| `one_name` | Pages are stored under the name of the first weights, as SGLang's own keys would have it. |

It also copies between the device and a `page_first` host pool, for which SGLang has only GPU kernels.
SGLANG_TEST_RELEASE is a version for SGLang to report.
"""

import os
from pathlib import Path

import sglang
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from kvferry.engine.hosts.sglang.storage.pages import Pages
from kvferry.engine.protocol.receive.fetch import PeerFetch
from kvferry.engine.protocol.receive.ledger import Ledger


def switch(file, owner, name, replacement):
    original, path = getattr(owner, name), Path(os.environ["SGLANG_TEST_SWITCHES"], file)
    setattr(
        owner, name, lambda *arguments: replacement(original, *arguments) if path.exists() else original(*arguments)
    )


def layers(host):
    """SGLang's own views of each layer's K and V, on the host and on the device."""
    return list(zip(host.host_kv_data_refs, host.device_k_buffers + host.device_v_buffers, strict=True))


def to_host(host, device_pool, host_indices, device_indices, io_backend):
    for near, far in layers(host):
        near[host_indices] = far[device_indices]


def to_device(host, device_pool, host_indices, device_indices, layer_id, io_backend, **_):
    for near, far in layers(host)[layer_id :: host.layer_num]:
        far[device_indices] = near[host_indices]


def register():
    sglang.__version__ = os.environ.get("SGLANG_TEST_RELEASE", sglang.__version__)
    for owner, name in (Ledger, "clean"), (Ledger, "record"), (PeerFetch, "adds_up"):
        switch("unchecked", owner, name, lambda *_: True)
    use, first = Pages.use_weights, {}
    Pages.use_weights = lambda pages, *name: (first.setdefault(pages, name), use(pages, *name))[1]
    switch("one_name", Pages, "use_weights", lambda _, pages, *__: use(pages, *first[pages]))
    if os.environ["SGLANG_TEST_LAYOUT"] == "page_first":
        MHATokenToKVPoolHost.backup_from_device_all_layer = to_host
        MHATokenToKVPoolHost.load_to_device_per_layer = to_device

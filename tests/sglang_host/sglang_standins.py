"""Objects with the shape of SGLang's pools and requests, and instances that are called as its queues call them."""

import itertools
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import torch

from kvferry.engine import Shard
from kvferry.engine.hosts.common.checkpoints import Checkpoint
from kvferry.engine.hosts.common.ranks import WorkerRank, join
from kvferry.engine.hosts.common.settings import EngineSettings
from kvferry.engine.hosts.common.weights import digest_models
from kvferry.engine.hosts.sglang.layout import Layout
from kvferry.engine.hosts.sglang.transfer.manager import Manager
from kvferry.engine.hosts.sglang.transfer.receiver import Receiver
from kvferry.engine.hosts.sglang.transfer.requests import Handoffs
from kvferry.engine.hosts.sglang.transfer.routes import BootstrapServer, Replica, Routes, register
from kvferry.engine.hosts.sglang.transfer.sender import Sender
from kvferry.engine.hosts.sglang.weights import Weights
from kvferry.transport.address import Tcp

PAGE, PAGES, HEADS = 4, 32, 4
CONFIG = SimpleNamespace(get_total_num_kv_heads=lambda: HEADS, get_swa_num_kv_heads=lambda _: 2)
FAILED, BOOTSTRAPPING, WAITING, TRANSFERRING, SUCCESS = range(5)

_rooms = itertools.count(1)


class PagedPool:
    page_size, dtype = PAGE, torch.float32

    def get_contiguous_buf_infos(self):
        return tuple(zip(*((each.data_ptr(), each.nbytes, each[:PAGE].nbytes) for each in self.tensors), strict=True))


class MHATokenToKVPool(PagedPool):
    kv_cache_layout, head_dim, v_head_dim = "nhd", 8, 6

    def __init__(self, heads=HEADS, layers=2):
        self.layer_num = layers
        self.tensors = [torch.randn(PAGES * PAGE, heads, width) for width in (8, 6) for _ in range(layers)]


class MLATokenToKVPool(PagedPool):
    kv_cache_dim, layer_num = 12, 2

    def __init__(self):
        self.tensors = [torch.randn(PAGES * PAGE, 1, 12) for _ in range(2)]


class SWAKVPool:
    page_size = PAGE

    def __init__(self):
        self.full_kv_pool, self.swa_kv_pool = MHATokenToKVPool(layers=1), MHATokenToKVPool(heads=2)
        self.layers_mapping = {1: (0, False), 0: (0, True), 2: (1, True)}


class MambaPool:
    """The channels of a convolution are those of queries, keys and values."""

    conv_slice_axis, mamba_layer_ids = 0, (0, 2)

    def __init__(self, ranks, parts):
        self.conv_shard_groups = parts
        conv, temporal = torch.randn(2, 5, 40 // ranks, 3), torch.randn(2, 5, 4 // ranks, 6, 4)
        self.mamba_cache = SimpleNamespace(conv=[conv], temporal=temporal)


class HybridLinearKVPool:
    page_size = PAGE

    def __init__(self, ranks=1, parts=(8, 8, 24)):
        self.full_kv_pool, self.mamba_pool = MHATokenToKVPool(HEADS // ranks, layers=1), MambaPool(ranks, parts)
        self.full_attention_layer_id_mapping = {1: 0}


def request(length=20, **fields):
    plain = dict.fromkeys(["extra_key", "_user_cache_salt", "token_type_ids", "multimodal_inputs", "input_embeds"])
    plain |= {"positional_embed_overrides": None, "disagg_prefill_dp_rank": None, "bootstrap_host": "127.0.0.1"}
    own = {"rid": "request", "origin_input_ids": list(range(length)), "output_ids": [], "bootstrap_room": next(_rooms)}
    return SimpleNamespace(**plain | own | fields)


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def reaches(transfer, state):
    until(lambda: transfer.poll() in (state, FAILED))
    return transfer.poll() == state


class Instance(ExitStack):
    """One rank. A prefill instance has a bootstrap server, which its replicas share."""

    def __init__(self, pool=None, *, logprobs=4, **settings):
        super().__init__()
        self.pool = pool or MHATokenToKVPool()
        self.metadata = SimpleNamespace(output_ids=torch.zeros(4, 2).int(), logprobs=torch.zeros(4, logprobs), size=4)
        self.model = torch.nn.Linear(4, 4).requires_grad_(False)
        for weight in self.model.parameters():
            weight.fill_(1)
        self.version = "default"
        layout, rank = Layout(self.pool, CONFIG, Shard(), 7), WorkerRank(0, 1, 0, lambda value: [value])
        settings = EngineSettings.read(settings, "the test", lambda _: "127.0.0.1")
        self.engine = self.enter_context(join(settings, layout.pool(layout.spec("tiny", {}), "cpu"), rank))
        weights = Weights(
            self.engine,
            Checkpoint("tiny", "", frozenset()),
            lambda: digest_models([self.model], experts_move=False),
            rank.gather,
            lambda: self.version,
            caches=True,
        )
        states, routes = [name for name in layout.groups if name != "full"], Routes(beyond_loopback=False)
        handoffs, self.refused = Handoffs(self.metadata), []
        self.manager = Manager(self.engine, rank, 1, PAGE, states, handoffs, weights, routes, 20, self.refused.append)

    def serve(self, port=0, *, replica=0, replicas=1):
        if replica == 0:
            self.callback((server := BootstrapServer("127.0.0.1", port)).close)
            port = server.server_address[1]
        self.port, self.manager.replicas = port, replicas
        self.manager.rank = self.manager.rank._replace(replica=replica)
        register(Tcp("127.0.0.1", port), Replica(replica, replicas, self.engine.address, self.engine.incarnation, 0), 5)
        return self

    def sender(self, request):
        sender = Sender(mgr=self.manager, bootstrap_addr="", bootstrap_room=request.bootstrap_room)
        sender.open(request)
        sender.init(0, 1)
        return sender

    def receiver(self, request, port):
        receiver = Receiver(mgr=self.manager, bootstrap_addr="", bootstrap_room=request.bootstrap_room)
        receiver.open(SimpleNamespace(**vars(request), bootstrap_port=port), recomputed=False)
        return receiver


def allocate(receiver, pages, states=(), prefix=0):
    assert reaches(receiver, WAITING)
    receiver.send_metadata(np.array(pages, np.int32), 2, list(states), decode_prefix_len=prefix)


def rows(pool, pages):
    return [tensor.view(PAGES, PAGE, -1)[pages].flatten(0, 1) for tensor in pool.tensors]


def same(rows, others):
    return all(torch.equal(*pair) for pair in zip(rows, others, strict=True))

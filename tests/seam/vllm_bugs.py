"""Faults that the simulation at vLLM's level must catch, and its one other patch. It needs vLLM."""

from contextlib import contextmanager
from unittest.mock import patch

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kvferry.engine.hosts.vllm import scheduler
from kvferry.engine.hosts.vllm.connector import KVFerryConnector
from kvferry.engine.hosts.vllm.layout import packings
from kvferry.engine.hosts.vllm.names import adapters, salts
from kvferry.engine.hosts.vllm.scheduler import SchedulerHalf
from kvferry.engine.hosts.vllm.scheduling import blocks, keys, offers
from kvferry.engine.hosts.vllm.worker import WorkerHalf
from kvferry.engine.sources import lookups


@contextmanager
def patient_lookups(seconds):
    """A context in which a busy machine does not make a disk look stuck."""
    with patch.multiple(lookups, STUCK_S=seconds, LOOKUP_S=seconds), patch.object(adapters, "READ_S", seconds):
        yield


_keys, _salts = keys.Keys.__init__, keys.Keys.salts


def _nothing(*_):
    return None


def _salts_of_any_weights(self, tracked):
    tracked.outdated = False
    return _salts(self, tracked)


def _keys_without_lookahead(self, salts, lookahead, *, rewinds):
    _keys(self, salts, 0, rewinds=rewinds)


def _leave_store(connector):
    connector._scheduler._loads._store = None


WRONG_ROWS = {
    "a window's first block is cached with rows missing": patch.object(blocks.Blocks, "plan_windows", _nothing),
    "the workers keep the old weights' name": patch.object(WorkerHalf, "_change_weights", _nothing),
    "KV from before a change of weights is cached after it": patch.object(scheduler, "set_cache_salt", _nothing),
    "KV from before a change of weights is sent after it": patch.object(keys.Keys, "salts", _salts_of_any_weights),
    "media are named by vLLM's counter": patch.object(salts, "_digest_media", lambda feature: feature.identifier),
    "draft rows are named without the tokens that they read": patch.object(
        keys.Keys, "__init__", _keys_without_lookahead
    ),
    "an indexer's scales are taken to lie in its rows": patch.object(
        packings, "_scales_last", lambda pages, fields: packings.by_token(pages, fields=fields)
    ),
    "held blocks are not kept from vLLM": patch.multiple(blocks.Blocks, hold=_nothing, release=_nothing),
    "a failed load is not reported": patch.object(WorkerHalf, "_refuse", _nothing),
    "every request has the same salt": patch.object(salts.Salts, "of", lambda *_: (b"",)),
    "the rest of a loaded block keeps another layer's bytes": patch.object(
        KVFerryConnector, "get_loaded_kv_cache_group_ids", KVConnectorBase_V1.get_loaded_kv_cache_group_ids
    ),
}
"""Contexts in which a token attends to a wrong row."""

NO_REUSE = {
    "nothing is loaded": patch.object(SchedulerHalf, "match", lambda *_: 0),
    "a prompt is not cut short for its state": patch.object(offers, "_stop_short", _nothing),
    "nothing streams": patch.object(offers.Offers, "stream", _nothing),
    "a pause turns the store off": patch.object(KVFerryConnector, "reset_cache", _leave_store),
}
"""Contexts in which KV is computed again for no reason."""

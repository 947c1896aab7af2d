"""Faults that the simulation of `PrefixCache` must catch.

Each takes pytest's `monkeypatch`, and returns a pattern for the failure that it causes.
"""

from types import SimpleNamespace

from kvferry.engine import Engine, KVPool, PrefixCache
from kvferry.engine.extent import BlockOwner, Prompt, Snapshot
from kvferry.engine.reuse import rows
from kvferry.engine.reuse.windows import TrimmedWindow
from kvferry.transport import codec
from seam import bugs


def a_windows_partly_written_block_is_shared(patch):
    def advance(cache, request, valid):
        held_from, sizes = request.held_from, cache._block_tokens
        request.held_from = {name: row - row % sizes[name] for name, row in held_from.items()}
        original(cache, request, valid)
        request.held_from = held_from

    original = PrefixCache._advance
    patch.setattr(PrefixCache, "_advance", advance)
    return "WrongRow: .* of window layer"


def a_receive_of_whole_blocks_brings_only_the_window(patch):
    _fix_field(patch, "fill_from", {})
    return "WrongRow: a request after .* of window layer"


def weights_change_without_the_fingerprint(patch):
    original = Engine.change_weights
    patch.setattr(Engine, "change_weights", lambda engine, model: original(engine, engine.pool.spec.model))
    return r"WrongRow: .* from weights 'toy@(\d).* but holds .* from weights 'toy@(?!\1)"


def an_offer_outlives_clear(patch):
    def clear(cache):
        with patch.context() as quiet:
            quiet.setattr(cache.pool, "epoch_listeners", [])
            original(cache)

    original = PrefixCache.clear
    patch.setattr(PrefixCache, "clear", clear)
    _fix_field(patch, "epoch", SimpleNamespace(over=False))
    return r"WrongRow: .* load (\d+)'.* but holds .* load (?!\1')"


def media_is_missing_from_the_key(patch):
    original = Prompt.__init__
    patch.setattr(Prompt, "__init__", lambda prompt, tokens, salt: original(prompt, tokens, salt.partition(b"|")[0]))
    return "WrongRow: .* and media "


def a_forked_child_fills_its_parents_pool(patch):
    patch.setattr(KVPool, "claim", lambda pool: None)
    return "WrongRow: the audit .* but holds bytes that the model never wrote"  # in this process


def frames_have_no_checksum(patch):
    patch.setattr(codec, "zlib", SimpleNamespace(crc32=lambda data: 0))
    return "Violation: wrong meta"


def state_is_saved_under_the_wrong_position(patch):
    _fix_field(patch, "tail", None)
    return "WrongRow: .* of (state|opaque) layer .* but holds position"


def a_received_window_is_sent_on(patch):
    patch.setattr(BlockOwner, "received", lambda *_: None)
    return "WrongRow: .* of window layer"


def the_checkpoints_window_is_trimmed(patch):
    """The simulation seldom gets there, so a test of its own plants this."""
    original = TrimmedWindow.trim
    patch.setattr(TrimmedWindow, "trim", lambda window, valid, fallback: original(window, valid, 0))


def reused_rows_are_not_copied(patch):
    patch.setattr(rows, "copy_blocks", lambda *_: None)
    return "WrongRow: .* of (full|compressed) layer"


def every_receive_is_refused(patch):
    def receive(*arguments, **options):
        handle = original(*arguments, **options)
        handle.cancel()
        return handle

    original = Engine.receive
    patch.setattr(Engine, "receive", receive)
    return "Violation: refused"


def nothing_is_cached(patch):
    patch.setattr(PrefixCache, "_save_state", lambda *_: None)
    return "Violation: no hit"


def a_peer_vouches_for_any_block(patch):
    bugs.vouch_for_any_block(patch)
    return "WrongRow: "


def _fix_field(patch, name, value):
    """Every snapshot of an extent has this value, whatever it was given."""
    patch.setattr(Snapshot, name, property(lambda _: value, lambda *_: None), raising=False)

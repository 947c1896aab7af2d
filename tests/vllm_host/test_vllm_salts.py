"""Tenants, adapters, media and embeddings: KV is shared only under a name for their content."""

from types import SimpleNamespace as Object

import pytest
import torch
from vllm_standins import ASK, Request, adapter, cache_spec, checkpoint, rank_of, spec_of, until, window_spec

from kvferry.engine.hosts.vllm.commands import RequestBlocks, Save
from kvferry.engine.hosts.vllm.names.salts import Salts, hashes_media

HASH, COUNTER = "a" * 64, "renderer0-mm-1-image-0"
FINGERPRINTS = ["14b8b245752511cf", "b303549f2c653212", "0ea57cc3ad4e6198", "14b8b245752511cf", "5b8f34d7a00f3add"]
SALTS = ["", "eab9fc96952c4378", "4335ebafa3a35361", "72f2000a6ebf611b"]


def image(identifier, pixels=None, offset=0):
    data = None if pixels is None else {"pixel_values": Object(data=[torch.full((3, 4), pixels)])}
    place = Object(offset=offset, length=4)
    return [Object(identifier=identifier, mm_hash=identifier, modality="image", data=data, mm_position=place)]


def salts_of(**fields):
    salts, request = Salts(hashes_media=True), Request(8, **fields)
    inputs = salts.read(request)
    until(lambda: salts.ready(request, inputs))
    return salts.of(request, inputs)


def is_saved(instance, **fields):
    request = Request(100, **fields)
    instance.admit(request)
    instance.compute(request, 100)
    if kept := instance.finish(request)[0]:
        instance.wait(request)
    return kept


def stored_tokens(instance, **fields):
    instance.scheduler.added(request := Request(100, **fields))
    return instance.match(request)


def test_the_salt_covers_all_that_decides_the_kv(tmp_path):
    def requests():
        yield {}
        yield from ({"cache_salt": salt} for salt in "ab")
        yield from ({"lora_request": adapter(tmp_path / text, text, name)} for name, text in ("ax", "bx", "ay"))
        yield from ({"mm_features": image(digit * 64, None, at)} for digit, at in (("a", 0), ("b", 0), ("a", 1)))
        yield from ({"mm_features": image(COUNTER, pixels, at)} for pixels, at in ((1, 0), (2, 0), (1, 1)))
        yield from ({"prompt_embeds": torch.full((8, 4), n, dtype=torch.bfloat16)} for n in (1, 2))

    salts = [salt for fields in requests() for salt in salts_of(**fields)]
    assert len(set(salts)) == len(salts) == 14
    assert salts == [salt for fields in requests() for salt in salts_of(**fields)]


def test_the_fingerprints_and_salts_of_existing_stores_are_kept():
    fp8 = cache_spec(kv_quant_mode=Object(name="FP8_PER_TENSOR"))
    ranks = [
        rank_of([cache_spec()]),
        rank_of([cache_spec()], backend="CPU_ATTN"),
        rank_of([fp8], cache_dtype="fp8"),
        rank_of([cache_spec(num_heads=1, num_kv_heads=1)], tp=8),
        rank_of([cache_spec(), window_spec(32)]),
    ]
    assert [spec_of(*rank).fingerprint[:16] for rank in ranks] == FINGERPRINTS
    requests = {}, {"cache_salt": "a"}, {"mm_features": image(HASH, 1)}, {"prompt_embeds": torch.ones(8, 4)}
    assert [salts_of(**fields)[-1].hex()[:16] for fields in requests] == SALTS


@pytest.mark.parametrize(("identifier", "hashed"), [(COUNTER, False), (HASH, False), ("mine", True), (HASH, True)])
def test_an_identifier_that_names_another_image_after_a_restart_is_a_miss(start, store, identifier, hashed):
    assert is_saved(start(store, hashes_media=hashed), mm_features=image(identifier, 1))
    assert stored_tokens(start(store, hashes_media=hashed), mm_features=image(identifier, 2)) == 0
    assert stored_tokens(start(store, hashes_media=hashed), mm_features=image("another name", 1)) == 96


@pytest.mark.parametrize("pixels", [None, 1])
def test_an_entry_under_a_salt_that_named_its_media_is_still_hit(start, store, pixels):
    older, request = start(store), Request(100)  # it saves as a release did that knew no other name
    older.allocate(request)
    extent = RequestBlocks(request.all_token_ids, request.blocks, salts_of(mm_features=image(HASH, pixels))[0], 96)
    older.workers[0].run([Save("save", extent, ["disk"], None)])
    until(lambda: older.workers[0].poll() and older.workers[0].take_ended())
    assert stored_tokens(start(store), mm_features=image(HASH, 1)) == 96
    assert stored_tokens(start(store, hashes_media=False), mm_features=image(HASH, 1)) == (96 if pixels else 0)


@pytest.mark.parametrize(("prefix_caching", "cache_gb"), [(False, 0), (False, 4), (True, 0)])
def test_vllm_hashes_media_unless_both_caches_are_off(prefix_caching, cache_gb):
    model = Object(multimodal_config=Object(mm_processor_cache_gb=cache_gb))
    config = Object(model_config=model, cache_config=Object(enable_prefix_caching=prefix_caching))
    assert hashes_media(config) == ((prefix_caching, cache_gb) != (False, 0))


@pytest.mark.parametrize(
    ("sent", "asked", "admitted"),
    [
        ((COUNTER, 1), ("renderer0-mm-9-image-0", 1), True),
        ((COUNTER, 1), (COUNTER, 2), False),
        ((COUNTER, 1), (COUNTER, None), False),
        ((HASH, 1), (HASH, None), True),
        ((HASH, 1), (HASH, 2), False),
    ],
)
def test_a_peers_kv_is_admitted_only_for_the_same_image(start, sent, asked, admitted):
    prefill, decode, offered = start(), start(), Request(40, ASK, mm_features=image(*sent))
    request = Request(40, prefill.prefill(offered), mm_features=image(*asked))
    if decode.admit(request):
        decode.wait(request)
    assert decode.holds(request, 40) == admitted


def test_media_that_cannot_be_named_are_not_shared(start, store):
    instance, shared_memory = start(store), image("b" * 64, 1)
    shared_memory[0].data = {"address": Object(data=0), "monotonic_id": Object(data=1)}
    assert not is_saved(instance, mm_features=shared_memory)
    assert not is_saved(instance, mm_features=image(HASH))
    assert not instance.prefill(Request(40, ASK, mm_features=image(COUNTER)))["do_remote_prefill"]
    assert is_saved(instance, mm_features=image("reused", 1))
    assert not is_saved(instance, mm_features=image("reused", 2))  # vLLM takes it for the first


def test_media_are_not_shared_while_the_encoder_cache_is_of_old_weights(start, store):
    instance = start(store)
    assert is_saved(instance, mm_features=image(HASH, 1))
    instance.core.call("update_weights", checkpoint(1))
    assert not is_saved(instance, mm_features=image(HASH, 1))
    instance.core.call("reset_encoder_cache")
    assert is_saved(instance, mm_features=image(HASH, 1))


@pytest.mark.parametrize("inplace", [True, False])
def test_an_adapter_that_is_replaced_shares_nothing_with_the_old_one(start, store, tmp_path, inplace):
    instance, old = start(store), adapter(tmp_path / "lora", "old")
    assert is_saved(instance, lora_request=old)
    instance.admit(running := Request(100, seed=1, lora_request=old))
    new = adapter(tmp_path / "lora", "newer", load_inplace=inplace)
    if not inplace:
        instance.core.call("remove_lora", 1)
    instance.core.call("add_lora", new)
    instance.scheduler.added(later := Request(100, seed=1, lora_request=new))
    instance.match(later)
    assert later.block_hashes != running.block_hashes
    instance.compute(running, 100)
    assert instance.finish(running) == (False, None)
    assert stored_tokens(instance, lora_request=new) == 0
    assert is_saved(instance, lora_request=new)
    assert stored_tokens(start(store), lora_request=adapter(tmp_path / "copy", "newer")) == 96


def test_an_adapter_whose_files_may_not_be_what_the_workers_hold_is_not_shared(start, store, tmp_path):
    instance = start(store)
    instance.core.call("add_lora", adapter(tmp_path / "lora", "old"))
    assert not is_saved(instance, lora_request=adapter(tmp_path / "lora", "newer"))
    assert not is_saved(instance, lora_request=adapter(tmp_path / "missing", lora_int_id=2))


def test_an_adapter_whose_files_change_while_a_request_runs_is_neither_saved_nor_admitted(start, store, tmp_path):
    prefill, decode = start(store), start()
    prefill.admit(offered := Request(100, ASK, lora_request=adapter(tmp_path / "lora", "old")))
    adapter(tmp_path / "lora", "newer")  # which a worker may be the next to read
    prefill.compute(offered, 100)
    request = Request(100, prefill.finish(offered)[1], lora_request=adapter(tmp_path / "copy", "old"))
    decode.admit(request)
    decode.step()
    prefill.wait(offered)
    decode.wait(request)
    assert decode.samples["transfers", "receive", "prompt_mismatch"] == 1
    assert stored_tokens(start(store), lora_request=request.lora_request) == 0

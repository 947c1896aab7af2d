"""Host memory, buckets and other instances as sources of a prefix, and the KV events that tell routers of them."""

from types import SimpleNamespace as Object

import pytest
import seam.copies
import torch
from vllm_standins import ASK, BLOCK, HEADS, WIDTH, Request, checkpoint, settings

from kvferry.engine.hosts.vllm.scheduling.events import Removed
from kvferry.engine.hosts.vllm.settings import check_sleep

BLOCK_BYTES = BLOCK * 2 * HEADS * WIDTH * 4
MEMORY, SHARE = {"memory_max_bytes": 1 << 22}, {"share": True}


def serve(instance, request):
    """Until all that the request leaves has been saved."""
    params = instance.prefill(request)
    if not any(instance.windows):
        instance.wait(request)
    instance.step_until(lambda: not instance.scheduler.has_commands())
    return params


def loads(instance, request, cached_tokens=0):
    if tokens := instance.admit(request, cached_tokens):
        instance.wait(request)
        assert not (instance.failed or instance.bad_blocks)
        assert instance.holds(request, cached_tokens + tokens)
        assert instance.holds_cached(request, cached_tokens + tokens)
    return tokens


def address(instance):
    return instance.workers[0].engine.address


@pytest.mark.parametrize("windows", [(None,), (None, 32)])
def test_an_instance_loads_from_its_memory(start, windows):
    instance = start(MEMORY, tp=2, windows=windows)
    serve(instance, Request(100))
    assert loads(instance, request := Request(120), cached_tokens=16) == 80
    assert instance.scheduler.tier_of_load(request) == "memory"
    assert instance.samples["source_tokens", "memory://host"] == 80
    assert loads(instance, Request(70)) == (0 if any(windows) else 64)
    assert loads(instance, Request(20, cache_salt="tenant")) == 0


def test_instances_meet_in_a_bucket(start, tmp_path):
    bucket = {"object_url": tmp_path.as_uri()}
    serve(first := start(bucket), Request(100))
    assert [(event.medium, len(event.block_hashes)) for event in first.scheduler.take_events()] == [("STORAGE", 6)]
    assert loads(start(bucket, tp=2), Request(120)) == 96


@pytest.mark.parametrize("windows", [(None,), (None, 32)])
def test_a_prefix_that_one_instance_served_is_a_hit_on_another(start, windows):
    first, idle = start(SHARE, tp=2, windows=windows), start(SHARE, windows=windows)
    second = start({"peers": [address(idle), address(first).removeprefix("tcp://")]}, windows=windows)
    serve(first, Request(100))
    assert loads(second, request := Request(120)) == 96
    assert second.scheduler.tier_of_load(request) == "peers"
    assert second.samples["source_tokens", address(first)] == 96


def test_each_part_comes_from_the_nearest_tier_that_has_it(start):
    serve(far := start(SHARE), Request(100))
    near = start(MEMORY | {"peers": [address(far)]})
    near.scheduler.added(short := Request(33))
    near.allocate(short)
    near.compute(short, 33)
    near.finish(short)
    near.wait(short)
    assert loads(near, Request(120)) == 96
    assert (near.samples["source_tokens", "memory://host"], near.samples["source_tokens", address(far)]) == (32, 64)


@pytest.mark.parametrize("how", ["reuses a block", "resets its cache"])
def test_a_peer_stops_sharing_what_vllm_gives_up(start, how):
    serve(first := start(SHARE), served := Request(100))
    first.cache.get_new_blocks(served.blocks[0][2:3]) if how == "reuses a block" else first.cache.reset_prefix_cache()
    first.step()
    assert loads(start({"peers": [address(first)]}), Request(120)) == (32 if how == "reuses a block" else 0)


def test_a_block_that_went_bad_on_a_peer_is_computed_again(start):
    serve(first := start(SHARE), served := Request(100))
    first.tensors[0]["layers.1.attn"][served.blocks[0][3], 2, 5, 1] += 1
    second, request = start({"peers": [address(first)]}), Request(120)
    assert second.admit(request) == 96
    second.wait(request)
    assert second.bad_blocks == set(request.blocks[0][3:])
    assert second.holds(request, 48)
    first.step_until(lambda: not first.cache.cached)  # or its own requests would go on from that block
    first.step()
    assert loads(start({"peers": [address(first)]}), Request(120)) == 0


def test_a_write_that_strays_into_vllms_own_hit_fails_the_whole_load(start, monkeypatch):
    serve(far := start(SHARE), Request(100))
    near, short, request = start({"peers": [address(far)]}), Request(33), Request(120)
    near.scheduler.added(short)
    near.allocate(short)
    near.compute(short, 33)
    near.finish(short)
    near.wait(short)
    near.scheduler.added(request)
    near.allocate(request)
    request.blocks[0][:2] = hit = short.blocks[0][:2]
    request.num_computed_tokens = 32
    strayed = seam.copies.misdirect_one_write(monkeypatch, 32, hit[1])
    assert near.schedule(request, 32) == 64
    near.wait(request)
    assert strayed
    assert (near.failed, near.bad_blocks) == ({request.request_id}, set())
    assert not near.cache.cached
    assert near.holds(request, 16)  # other requests may be reading the hit, so it is not wiped


def test_a_request_that_ends_with_a_stale_step_in_flight_saves_nothing(start):
    instance, request = start(MEMORY), Request(300, num_in_flight_tokens=60)
    instance.admit(request)
    instance.compute(request, 20)
    assert instance.finish(request, "FINISHED_ABORTED") == (False, None)


def test_a_forced_reset_finds_no_block_held(start):
    instance, request = start(MEMORY, windows=(None, 32)), Request(100, ASK)
    instance.admit(request)
    instance.step(request)
    assert any(instance.cache.references.values())
    request.status, request.num_preemptions = Object(name="PREEMPTED"), 1
    instance.cache.reset_prefix_cache()
    assert not any(instance.cache.references.values())


def test_a_request_that_vllm_does_not_ask_again_is_kept_from_new_weights(start):
    instance, request = start(MEMORY), Request(100, skip_reading_external_kv=True)
    instance.scheduler.added(request)
    instance.core.call("update_weights", checkpoint(1))
    assert instance.scheduler.match(request, 32) is None
    assert request.cache_salt
    instance.allocate(request)
    instance.compute(request, 100)
    assert instance.finish(request) == (False, None)


def test_sleep_mode_is_refused_with_sharing():
    config = Object(model_config=Object(enable_sleep_mode=True))
    check_sleep(config, settings(**MEMORY))
    with pytest.raises(ValueError, match="--enable-sleep-mode"):
        check_sleep(config, settings(**SHARE))


def test_a_router_names_the_source(start, caplog):
    serve(first := start(SHARE), Request(100))
    second, port = start(SHARE), int(address(first).rpartition(":")[2])
    source = {"kv_request_id": "any", "remote_host": "127.0.0.1", "remote_port": port}
    assert loads(second, Request(120, {"remote_kv_source": source | {"remote_port": str(port)}})) == 0
    assert "remote_port must be an integer" in caplog.text
    assert loads(second, Request(120, {"remote_kv_source": source})) == 96


def test_prefill_takes_the_previous_turn_from_decode(start):
    prefill, decode = start(SHARE), start({"bidirectional_kv_xfer": True}, tp=2)
    request = Request(40, prefill.prefill(Request(40, ASK)))
    assert loads(decode, request) == 40
    decode.scheduler.allocated(request, (), 0)
    request.all_token_ids, request.num_tokens = Request(100).all_token_ids, 100
    request.blocks[0] += [decode.free.pop() for _ in range(4)]
    decode.compute(request, 99)
    turn = decode.finish(request)[1]
    decode.wait(request)
    assert loads(prefill, Request(130, turn), cached_tokens=32) == 64


def test_events_say_what_memory_holds_and_what_it_has_lost(start):
    instance, held = start({"memory_max_bytes": 10 * BLOCK_BYTES}), set()
    for seed in range(4):
        serve(instance, Request(4 * BLOCK + 1, seed=seed))
        for event in instance.scheduler.take_events():
            assert (event.medium, event.group_idx) == ("CPU", 0)
            held = held - set(event.block_hashes) if isinstance(event, Removed) else held | set(event.block_hashes)
    found = [instance.admit(Request(4 * BLOCK + 1, seed=seed)) for seed in range(4)]
    assert (found[0], found[3]) == (0, 4 * BLOCK)
    starts = [Request(tokens, seed=seed).all_token_ids for seed, tokens in enumerate(found)]
    assert held == {hash(tuple(it[:end])) for it in starts for end in range(BLOCK, len(it) + 1, BLOCK)}


def with_image(length, content, offset=70):
    data = {"pixel_values": Object(data=torch.tensor([content]))}
    place = Object(offset=offset, length=8)
    image = Object(identifier=f"{content:064x}", mm_hash="", modality="image", data=data, mm_position=place)
    return Request(length, mm_features=[image])


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_an_image_changes_only_its_own_and_later_keys(start, store, tier):
    instance = start(MEMORY if tier == "memory" else store)
    serve(instance, with_image(100, 1))
    assert [instance.admit(it) for it in (with_image(100, 1), with_image(100, 2), Request(100))] == [96, 64, 64]
    assert instance.admit(with_image(100, 1, offset=71)) == 64


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"memory_max_bytes": "1G"}, "memory_max_bytes must be"),
        ({"peers": "127.0.0.1:5600"}, "peers must be a list"),
        ({"peers": ["127.0.0.1:5600"] * 65}, "at most 64 instances"),
        ({"peers": [5600]}, "a host and a port"),
        ({"peers": ["192.0.2.1:5600"]}, "beyond loopback"),
        ({"peers": ["127.0.0.1:5600"], "share": False}, "peers needs share"),
        ({"directory": "127.0.0.1:6379"}, "redis"),
        ({"object_url": "bucket"}, "refuses this URL"),
        ({"object_options": {}}, "needs object_url"),
        ({"share": True, "policy": "fail"}, "recompute"),
        ({**MEMORY, "role": "kv_producer"}, "kv_both"),
    ],
)
def test_bad_settings_name_their_cause(extra, message):
    with pytest.raises(ValueError, match=message):
        settings(**extra)

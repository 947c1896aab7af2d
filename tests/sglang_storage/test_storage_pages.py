"""The storage back end without SGLang: real stores and engines, over stand-ins for its pools."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from seam import bugs
from storage_standins import LAYOUTS, PAGES, Cache, chain, named
from stored_files import DAMAGES, ending_at, files, zero

from kvferry.engine.hosts.sglang.storage.pools import read_pools
from kvferry.engine.hosts.sglang.storage.settings import StorageSettings
from kvferry.engine.hosts.sglang.storage.support import check_storage

KEYS, SAVED, LOADED = chain(*"abcde"), [7, 2, 23, 0, 11], [3, 20, 1, 8, 9]


@pytest.fixture
def settings(request, tmp_path):
    if getattr(request, "param", "disk") == "disk":
        return {"path": str(tmp_path), "max_bytes": 1 << 30}
    pytest.importorskip("obstore")
    return {"url": f"file://{tmp_path}"}


both_stores = pytest.mark.parametrize("settings", ["disk", "objects"], indirect=True)


@pytest.fixture
def attach(settings):
    opened = []

    def attach(cache, *arguments, **numerics):
        opened.append(cache.open(settings, *arguments, **numerics))
        return opened[-1]

    yield attach
    for pages in opened:
        pages.engine.close()


def save(pages, cache, start=0, stop=5):
    return pages.move(KEYS[start:stop], cache.slots(SAVED[start:stop]), KEYS[:start], save=True)


def load(pages, cache, start=0):
    return pages.move(KEYS[start:], cache.slots(LOADED[start:]), KEYS[:start], save=False)


@pytest.mark.parametrize("latent", [False, True], ids=["heads", "latent"])
@pytest.mark.parametrize(("written", "read"), list(zip(LAYOUTS, LAYOUTS[1:] + LAYOUTS[:1], strict=True)))
def test_pages_move_between_layouts_and_touch_no_others(attach, written, read, latent):
    dtype = torch.float8_e4m3fn if latent else torch.bfloat16
    first, second = Cache(written, latent=latent, dtype=dtype), Cache(read, latent=latent, dtype=dtype)
    others = sorted(set(range(PAGES)) - set(LOADED))
    before = second.read(others)
    assert save(attach(first), first) == [True] * 5
    assert load(attach(second), second) == [True] * 5
    assert torch.equal(second.read(LOADED), first.read(SAVED))
    assert torch.equal(second.read(others), before)


@both_stores
def test_a_prompt_is_saved_and_loaded_in_stretches(attach):
    pages = attach(cache := Cache())
    assert save(pages, cache, 3, 5) == [True] * 2  # SGLang's write-back policy saves leaves first
    assert pages.count(KEYS[3:], KEYS[:3]) == 0
    assert save(pages, cache, 0, 3) == [True] * 3
    assert [pages.count(KEYS), pages.count(KEYS[2:], KEYS[:2]), pages.count(chain(*"abXde"))] == [5, 3, 2]
    assert load(pages, cache, 2) == [True] * 3
    assert torch.equal(cache.read(LOADED[2:]), cache.read(SAVED[2:]))
    assert pages.move(chain(*"abXde"), cache.slots(LOADED), (), save=False) == [True] * 2 + [False] * 3
    pages.clear()
    assert pages.count(KEYS) == 0


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("end", [80, 96], ids=["first half", "second half"])
def test_a_damaged_page_is_a_miss_until_it_is_saved_again(attach, tmp_path, damage, end):
    pages = attach(cache := Cache())
    save(pages, cache)
    damage(*ending_at(files(tmp_path), end))
    assert load(pages, cache) == [True] * 2 + [False] * 3
    assert torch.equal(cache.read(LOADED[:2]), cache.read(SAVED[:2]))
    assert pages.count(KEYS) == 2
    save(pages, cache, 2, 3)
    assert load(pages, cache) == [True] * 5
    assert torch.equal(cache.read(LOADED), cache.read(SAVED))


def test_without_the_checks_a_damaged_page_is_a_hit(attach, tmp_path, monkeypatch):
    pages = attach(cache := Cache())
    save(pages, cache)
    zero(*ending_at(files(tmp_path), 96))
    bugs.check_nothing(monkeypatch)
    assert load(pages, cache) == [True] * 5
    assert not torch.equal(cache.read(LOADED), cache.read(SAVED))


@pytest.mark.parametrize(
    ("writer", "reader", "shared"),
    [
        ({"rank": 0, "ranks": 2}, {"rank": 1, "ranks": 2}, False),
        ({"rank": 0, "ranks": 2}, {"rank": 0, "ranks": 1}, False),
        ({"rank": 0, "ranks": 4, "heads": 2}, {"rank": 1, "ranks": 4, "heads": 2}, True),
        ({"rank": 0, "ranks": 4, "heads": 2}, {"rank": 2, "ranks": 4, "heads": 2}, False),
        ({"latent": True}, {"latent": True, "rank": 1, "ranks": 2}, True),
        ({"dtype": torch.float8_e4m3fn}, {"dtype": torch.float8_e5m2}, False),
    ],
    ids=str,
)
def test_ranks_share_pages_only_if_they_hold_the_same_heads(attach, writer, reader, shared):
    first, second = Cache(**writer), Cache(**reader)
    assert all(save(attach(first), first))
    assert load(attach(second), second) == [shared] * 5


@both_stores
def test_checkpoints_of_one_name_share_no_pages_if_their_values_differ(attach):
    first, second = Cache(), Cache()
    writer, reader = attach(first), attach(second)
    writer.use_weights(name := writer.engine.pool.spec.model, b"one digest")
    assert all(save(writer, first))
    for values, shared in (b"another digest", False), (b"one digest", True):
        reader.use_weights(name, values)
        assert load(reader, second) == [shared] * 5


@both_stores
def test_pages_belong_to_their_weights(attach):
    pages = attach(cache := Cache())
    save(pages, cache)
    assert attach(Cache(), "second").count(KEYS) == attach(Cache(), rope="yarn").count(KEYS) == 0
    for weights in "second", None:
        pages.use_weights(weights)
        assert pages.count(KEYS) == 0 and not any(load(pages, cache))
    other = chain("saved while the weights have no name")
    assert pages.move(other, cache.slots([1]), (), save=True) == [False]
    assert pages.move_each(other, cache.slots([1]), save=True) == [False]
    pages.use_weights("first")
    assert pages.count(other) == 0 and all(load(pages, cache))


@both_stores
def test_a_window_ends_where_all_of_its_pages_are_stored(attach):
    pages = attach(cache := Cache())
    for held in itertools.product([False, True], repeat=4):
        keys = chain(held, "b", "c", "d")
        kept = list(itertools.compress(keys, held))
        assert all(pages.move_each(kept, cache.slots(SAVED[: len(kept)]).long(), save=True))
        for window in 1, 2, 5:
            assert pages.window_end(keys, window) == max(n for n in range(5) if all(held[max(0, n - window) : n]))
    assert pages.move_each([keys[3], "absent"], cache.slots([5, 6]), save=False) == [True, False]
    assert torch.equal(cache.read([5]), cache.read([SAVED[3]]))


def test_a_full_store_keeps_the_first_pages(tmp_path):
    cache = Cache(heads=64)
    pages = cache.open({"path": str(tmp_path), "max_bytes": 1 << 19})
    with pages.engine:
        saved = save(pages, cache)
        assert saved[0] and not saved[-1]
        assert load(pages, cache) == saved


@pytest.mark.parametrize("slots", [torch.arange(1, 33), torch.arange(64), torch.arange(31), torch.arange(32).flip(0)])
def test_slots_must_be_whole_pages(attach, slots):
    with pytest.raises(ValueError, match="not 1 whole pages of 32"):
        attach(Cache()).move(KEYS[:1], slots, (), save=False)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"layout": "page_head"}, "--hicache-mem-layout, not page_head"),
        ({"layout": "layer_first"}, "expects host memory whose shape"),
        ({"kv_buffer": None}, "finds None"),
        ({"storage_format_tag": "hnd"}, "format 'hnd'"),
        ({"page_size": 1}, "multiple of 16 as --page-size, not 1"),
    ],
)
def test_an_unknown_host_layout_is_refused(change, error):
    vars((cache := Cache()).host).update(change)
    with pytest.raises(ValueError, match=error):
        cache.pool()


def test_an_unknown_host_pool_is_refused():
    cache = Cache()
    for hosts, error in (
        ({"kv": named("AsymmetricMHATokenToKVPoolHost", **vars(cache.host))}, "AsymmetricMHATokenToKVPoolHost"),
        ({"kv": cache.host, "draft": cache.host}, "pool 'draft'"),
        ({"kv": cache.host, "swa": cache.host}, "the cache has the groups"),
    ):
        with pytest.raises(ValueError, match=error):
            read_pools(hosts, cache.layout, "first", {})


class Arguments(SimpleNamespace):
    device = "cuda"

    def __getattr__(self, name):
        return None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pp_size", 2),
        ("enable_lora", True),
        ("disaggregation_mode", "decode"),
        ("hicache_host_memory_mode", "buffer_only"),
    ],
)
def test_a_feature_is_refused_by_its_flag(name, value):
    check_storage(Arguments(disaggregation_mode="prefill"))
    with pytest.raises(ValueError, match=f"--{name.replace('_', '-')}"):
        check_storage(Arguments(**{name: value}))


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({}, "give path and max_bytes"),
        ({"path": "kv"}, "give path and max_bytes"),
        ({"path": "kv", "max_bytes": 1, "url": "memory:///"}, "give path and max_bytes"),
        ({"path": "kv", "max_byte": 1}, "Did you mean 'max_bytes'"),
        ({"path": "kv", "max_bytes": "1G"}, "max_bytes"),
        ({"path": "kv", "max_bytes": 0}, "max_bytes"),
        ({"url": "memory:///", "timeout_s": -1}, "timeout_s"),
        ({"url": "memory:///", "options": {"secret_access_key": "hidden"}}, "credentials in the environment"),
        ({"url": "memory:///", "options": {"config": {"session_token": "hidden"}}}, "credentials in the environment"),
        ({"url": "http://user:hidden@127.0.0.1/"}, "credentials in the environment"),
    ],
    ids=str,
)
def test_a_wrong_setting_is_refused(given, error):
    with pytest.raises(ValueError, match=error) as refusal:
        StorageSettings.read({"backend_name": "kvferry"} | given)
    assert "hidden" not in str(refusal.value)

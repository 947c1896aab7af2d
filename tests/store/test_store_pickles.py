"""`version_1.pickle` holds objects as kvferry 0.1 pickled them. They must load in every later one, so never remake it.

Its store had been used, so it carries what it had cached. Its paths were made relative, for a test to place.
"""

import importlib
import pickle
from pathlib import Path

import pytest
from oracle import Truth
from store_support import is_sound, load, match, save
from support import WINDOWED, agreed, open_side, prompt

from kvferry.engine import DiskStore


@pytest.fixture
def old(tmp_path):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return tmp_path.joinpath if module == "pathlib" else super().find_class(module, name)

    with Path(__file__).with_name("version_1.pickle").open("rb") as stream:
        return Unpickler(stream).load()


async def test_an_old_spec_store_and_extent_work_together(old, tmp_path):
    spec, store, extent = old["spec"], old["store"], old["extent"]
    assert (spec, hash(spec), old["fingerprint"]) == (WINDOWED, hash(WINDOWED), WINDOWED.fingerprint)
    assert (type(store), extent.tokens) == (DiskStore, prompt(40))
    async with open_side(spec) as side, open_side(WINDOWED, tp=2) as other:
        assert (await save(side, store, 40)).verified
        assert (match(store, 40), store.stats()["max_bytes"]) == (40, 1 << 20)
        assert (await agreed(side.receive("load", [extent], store))).verified
        assert side.holds(Truth(WINDOWED, 40), [extent])
        assert (await load(other, DiskStore(tmp_path / "store", WINDOWED), 40)).verified

        extents = other.extents(prompt(40), seed=1)
        sends = side.send("on", [extent])
        assert (await agreed(other.receive("on", extents, side.address))).verified
        assert (await agreed(sends)).verified
        assert other.holds(Truth(WINDOWED, 40), extents)
    assert is_sound(tmp_path / "store")


def test_the_stores_old_module_still_imports():
    assert importlib.import_module("kvferry.engine.store.disk").DiskStore is DiskStore

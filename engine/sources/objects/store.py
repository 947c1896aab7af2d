"""KV in a bucket of S3 or its kin."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from kvferry.engine.extent import Prompt
from kvferry.engine.layout.checks import as_limit, int_list
from kvferry.engine.layout.pool import KVPool
from kvferry.engine.layout.spec import CacheSpec
from kvferry.engine.sources.entries.scheme import Scheme
from kvferry.engine.sources.interface import Sink, Source, Store
from kvferry.engine.sources.objects import format
from kvferry.engine.sources.objects.bucket import Bucket
from kvferry.engine.sources.objects.sink import ObjectSink
from kvferry.engine.sources.objects.source import ObjectSource


class ObjectStore(Store):
    """A store in a bucket: `engine.send(id, extent, to=store)` saves, and a receive or a fetch loads.

    `url` is such as `s3://bucket/folder`, and `options` go to `obstore.store.from_url`. Any number of processes, ranks
    and specs may share the folder, and they take no lock. It needs no closing, and can be pickled.
    """

    # Each request waits a long time, for a little bandwidth. A save holds its unfinished segments in memory.
    load_threads = 8
    save_threads = max_saves = 4

    def __init__(self, url: str, spec: CacheSpec, **options: Any) -> None:
        """Sends no request. Raises ValueError for a URL or an option that obstore refuses."""
        if not isinstance(url, str):
            raise TypeError(f"an ObjectStore needs a URL such as 's3://bucket/kv', not {type(url).__name__}")
        self._open(url, options, Scheme(spec), Bucket(url, options))

    def match(self, tokens: Iterable[int], *, salt: bytes) -> int:
        """How many leading tokens a load would give, or 0 if the bucket fails. It blocks for a few round trips."""
        prompt = Prompt(int_list("tokens", tokens), salt)
        return self._source.match(prompt, len(prompt))

    def prune(self, max_bytes: int) -> int:
        """Delete the oldest objects, of whatever spec, until the rest fit. Returns the bytes that it freed.

        It lists the whole store, so it is for a periodic job. It blocks, and raises OSError.
        """
        room, bucket = as_limit("max_bytes", max_bytes, least=0), self._source.bucket
        own = (each for each in bucket.objects(format.ROOT) if format.NAME.fullmatch(each["path"]))
        doomed = {}
        for each in sorted(own, key=lambda each: each["last_modified"], reverse=True):
            if (room := room - each["size"]) < 0 or not max_bytes:
                doomed[each["path"]] = each["size"]
        if doomed:
            bucket.delete(list(doomed))
        return sum(doomed.values())

    def with_spec(self, spec: CacheSpec) -> ObjectStore:
        """The same folder and connections for another spec, as after a change of weights."""
        store = object.__new__(type(self))
        store._open(self.url, self._options, Scheme(spec), self._source.bucket)
        return store

    def __getstate__(self) -> dict[str, Any]:
        return {"url": self.url, "options": self._options, "spec": self.spec}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._open(state["url"], state["options"], Scheme(state["spec"]), Bucket(state["url"], state["options"]))

    def __eq__(self, other: object) -> bool:
        """An engine keeps threads and staging for each store, so one that is opened again must count as the same."""
        return isinstance(other, ObjectStore) and (self._identity, self._options) == (other._identity, other._options)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"<ObjectStore of {self.spec.model!r} at {self.address}>"

    # The engine's side of a store.

    @property
    def address(self) -> str:
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def last_entry(self, tokens: int) -> range:
        return self._source.scheme.last_entry(tokens)

    def source(self) -> Source:
        return self._source

    def sink(self, pool: KVPool) -> Sink:
        return ObjectSink(self._source, pool)

    def _open(self, url: str, options: dict[str, Any], scheme: Scheme, bucket: Bucket) -> None:
        self.url, self.spec, self._options = url, scheme.spec, options
        self._source = ObjectSource(bucket, scheme)
        self._identity = url, scheme.spec.fingerprint

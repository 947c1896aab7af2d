import secrets

import pytest
from support import SPEC
from tier_servers import Proxy, request, s3_options, s3_server
from transports import gpu  # noqa: F401

from kvferry.engine import ObjectStore


@pytest.fixture(scope="session", params=["moto", "seaweedfs"])
def s3(request, tmp_path_factory):
    with s3_server(request.param, tmp_path_factory.mktemp("s3")) as server:
        make_bucket(server)
        yield server


def make_bucket(server):
    """SeaweedFS takes one write at once, and then holds the next until it has warmed up."""
    from obstore.store import from_url

    assert request(server.port, "PUT", "/bucket").status == 200
    for _ in range(3):
        from_url("s3://bucket", **s3_options(server.port)).put("ready", bytes(1 << 20))


class Folder:
    """A new folder of the bucket. Its stores go through `proxy`, and the rest of it does not."""

    def __init__(self, server, proxy):
        from obstore.store import from_url

        self.url, self.proxy = f"s3://bucket/{secrets.token_hex(4)}/kv", proxy
        self.client = from_url(self.url, **s3_options(server.port))

    def store(self, spec=SPEC, **options):
        return ObjectStore(self.url, spec, **s3_options(self.proxy.server_port) | options)

    def sizes(self):
        return {each["path"]: each["size"] for each in self.client.list().collect()}

    def segment(self, last):
        """The name of the one segment that ends at this position."""
        [name] = [name for name in self.sizes() if name.split("-")[-2] == str(last)]
        return name

    def change(self, name, edit):
        self.client.put(name, bytes(edit(bytearray(self.client.get(name).bytes()))))

    def count(self, method):
        return sum(seen == method for seen, _ in self.proxy.seen)


@pytest.fixture
def bucket(s3):
    with Proxy(s3.port) as proxy:
        yield Folder(s3, proxy)

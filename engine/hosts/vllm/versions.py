"""The vLLM releases that the connector has been run against, and the reader of each one's cache groups."""

import os
import re

from kvferry.engine.hosts.vllm.layout import by_manager, by_spec
from kvferry.engine.hosts.vllm.layout.description import Reader

READERS: dict[tuple[int, ...], Reader] = {(0, 32): by_spec, (0, 33): by_spec, (0, 34): by_spec, (0, 35): by_manager}
OPT_IN = "KVFERRY_ALLOW_UNTESTED_VLLM"


def reader_for(version: str) -> Reader:
    """Digests prove that bytes arrived, not that another release lays them out or caches them in the same way."""
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release in READERS:
        return READERS[release]
    if os.environ.get(OPT_IN) != "1":
        first, last = (".".join(map(str, each)) for each in (min(READERS), max(READERS)))
        raise RuntimeError(
            f"kvferry supports vLLM {first} to {last}, and this is {version}. Set {OPT_IN}=1 to try it anyway."
        )
    return READERS[min(READERS) if (0, 2) <= release < min(READERS) else max(READERS)]  # a checkout may say 0.1

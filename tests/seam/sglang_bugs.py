"""A plugin for the SGLang servers of the tests. It damages transfers and turns guards off when a request's id says so.

| In the rid | Effect on the decode instance |
|---|---|
| `fault=KIND:CHUNKS:RANK` | That rank's next chunks suffer this fault. |
| `unchecked` | The receivers check nothing until the next request comes. |

`SGLANG_TEST_WITHOUT` names hooks of the back end that do nothing.
"""

import os
import re
from contextlib import ExitStack
from unittest.mock import patch

from kvferry.engine.hosts.common import settings
from kvferry.engine.hosts.sglang.transfer.receiver import Receiver
from kvferry.engine.protocol.receive.fetch import PeerFetch
from kvferry.engine.protocol.receive.ledger import Ledger
from kvferry.transport.faults import FaultPlan


def register():
    plan, unchecked, original = FaultPlan({}), ExitStack(), Receiver.open
    settings._faults = lambda _: plan

    def open_with_faults(receiver, request, **keywords):
        unchecked.close()
        if "unchecked" in request.rid:
            for owner, name in (Ledger, "clean"), (Ledger, "record"), (PeerFetch, "adds_up"):
                unchecked.enter_context(patch.object(owner, name, lambda *_: True))
        fault = re.search(r"fault=(\w+):(\d+):(\d+)", request.rid)
        if fault and int(fault[3]) == receiver.kv_mgr.rank.number:
            plan.chances, plan.limit = {fault[1]: 1.0}, int(fault[2])
        elif "beside" not in request.rid:
            plan.chances = {}
        original(receiver, request, **keywords)

    Receiver.open = open_with_faults
    for hook in os.environ.get("SGLANG_TEST_WITHOUT", "").split():
        from kvferry.engine.hosts.sglang.transfer import backend

        assert hasattr(backend, f"_{hook}")
        setattr(backend, f"_{hook}", lambda original, *arguments, **keywords: original(*arguments, **keywords))

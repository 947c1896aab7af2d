"""A plugin for the SGLang servers of the tests. It damages transfers and turns guards off when a request's id says so.

| In the rid | Effect on the decode instance, until the next request comes |
|---|---|
| `fault=KIND:CHUNKS:RANK` | That rank's next chunks suffer this fault. |
| `unchecked` | The receivers check nothing. |
| `without hooks` | The radix cache is not guarded from pages and state that were never received. |
| `beside` | It leaves the last request's effects in place. |
"""

import re
from contextlib import ExitStack
from unittest.mock import patch

from kvferry.engine.hosts.common import settings
from kvferry.engine.hosts.sglang.transfer.receiver import Receiver
from kvferry.engine.protocol.receive.fetch import PeerFetch
from kvferry.engine.protocol.receive.ledger import Ledger
from kvferry.transport.faults import FaultPlan


def register():
    from kvferry.engine.hosts.sglang.transfer import backend

    plan, unchecked, original_open, rid = FaultPlan({}), ExitStack(), Receiver.open, ""

    def open_with_faults(receiver, request, **keywords):
        nonlocal rid
        if "beside" not in request.rid:
            rid, plan.chances = request.rid, {}
            unchecked.close()
            if "unchecked" in rid:
                for owner, name in (Ledger, "clean"), (Ledger, "record"), (PeerFetch, "adds_up"):
                    unchecked.enter_context(patch.object(owner, name, lambda *_: True))
            if (fault := re.search(r"fault=(\w+):(\d+):(\d+)", rid)) and int(fault[3]) == receiver.kv_mgr.rank.number:
                plan.chances, plan.limit = {fault[1]: 1.0}, int(fault[2])
        original_open(receiver, request, **keywords)

    def optional(hook):
        def call(original, *arguments, **keywords):
            return (
                original(*arguments, **keywords) if "without hooks" in rid else hook(original, *arguments, **keywords)
            )

        return call

    Receiver.open, settings._faults = open_with_faults, lambda _: plan
    backend._no_page_before_window = optional(backend._no_page_before_window)
    backend._match_less_than_all = optional(backend._match_less_than_all)

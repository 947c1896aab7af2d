"""Warns of requests that ask an instance for the other role's work. They are computed as if they had not asked."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from kvferry.engine.hosts.vllm.settings import Settings

_WARN_EVERY_S = 60  # a router that has it wrong has it wrong for every request

log = logging.getLogger("kvferry")


class RoleCheck:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._count, self._warned_s = 0, -math.inf

    def check(self, request_id: str, params: Mapping[str, Any]) -> None:
        prefills, decodes = params.get("do_remote_decode"), params.get("do_remote_prefill")
        if prefills and not self._settings.produces:
            mistake = "asks this kv_consumer to prefill for another instance"
        elif decodes and not prefills and not self._settings.consumes:
            mistake = "brings a ticket to this kv_producer"
        else:
            return
        self._count += 1
        if (now_s := time.monotonic()) >= self._warned_s + _WARN_EVERY_S:
            self._warned_s = now_s
            log.warning("request %r %s (%d so far): are the roles swapped?", request_id, mistake, self._count)

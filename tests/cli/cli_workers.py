"""Targets for worker processes. They import little, so that the processes start quickly."""

import os
import time
from pathlib import Path

from kvferry.engine.cli.errors import UsageError


def obey(link, cleaned):
    try:
        while True:
            act(link, link.receive())
    finally:
        Path(cleaned).touch()


async def obey_on_a_loop(link, cleaned):
    try:
        while True:
            act(link, await link.next())
    finally:
        Path(cleaned).touch()


def act(link, message):
    print("chatter")
    if message == "refuse":
        raise UsageError("not like that")
    if message == "crash":
        raise KeyError("a bug")
    if message == "die":
        os._exit(3)
    link.send(message)
    if message == "work":
        time.sleep(60)

"""Targets for worker processes. They import little, so that the processes start quickly."""

import os
import time
from pathlib import Path

from kvferry.engine.cli.errors import UsageError


def obey(pipe, cleaned):
    try:
        while True:
            act(pipe, pipe.receive())
    finally:
        Path(cleaned).touch()


async def obey_on_a_loop(pipe, cleaned):
    try:
        while True:
            act(pipe, await pipe.receive_async())
    finally:
        Path(cleaned).touch()


def relay(pipe, peer):
    while True:
        pipe.send(peer.exchange(pipe.receive()))


def act(pipe, message):
    print("chatter")
    if message == "refuse":
        raise UsageError("not like that")
    if message == "crash":
        raise KeyError("a bug")
    if message == "die":
        os._exit(3)
    pipe.send(message)
    if message == "work":
        time.sleep(60)

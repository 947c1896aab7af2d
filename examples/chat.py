"""Run `python examples/chat.py ROLE MODEL` for the roles prefill and decode, and chat with `nc -U decode.sock`."""

import asyncio
import json
import sys
from contextlib import closing, suppress
from uuid import uuid4

from transformers import AutoModelForCausalLM, AutoTokenizer

from kvferry.engine import Engine, Scheduler
from kvferry.engine.hosts.transformers import PagedModel


async def main(role, name):
    tokenizer, weights = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).float()
    model = PagedModel.allocate(weights, name=name, max_tokens=8192)
    scheduler = Scheduler(engine := Engine(model.pool), model.cache, lambda *step: model.forward(*step).argmax())

    async def prefill(reader, writer):
        with closing(writer):
            id, tokens = json.loads(await reader.readline())
            await scheduler.prefill(id, tokens, salt=b"", on_offer=lambda: writer.write(f"{engine.address}\n".encode()))

    async def admit(chat):
        id, tokens = uuid4().hex, tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        with suppress(OSError, EOFError):
            reader, writer = await asyncio.open_unix_connection("prefill.sock")
            with closing(writer):
                writer.write(f"{json.dumps([id, tokens])}\n".encode())
                return scheduler.receive(id, tokens, salt=b"", source=(await reader.readuntil()).decode().strip())
        return scheduler.reserve(tokens, salt=b"")  # prefill is down, so decode computes the prompt

    async def decode(reader, client):
        chat = []
        with closing(client), suppress(ConnectionError):  # a client that hangs up frees its blocks
            async for line in reader:
                chat += [{"role": "user", "content": line.decode()}, reply := {"role": "assistant", "content": ""}]
                async with await admit(chat[:-1]) as turn:  # receives the KV, and recomputes what was not verified
                    while len(reply["content"]) < 400 and (token := await turn.next_token()) != tokenizer.eos_token_id:
                        reply["content"] += tokenizer.decode(token)
                        client.write(tokenizer.decode(token).encode())
                        await client.drain()
                client.write(b"\n")

    async with engine, await asyncio.start_unix_server({"prefill": prefill, "decode": decode}[role], f"{role}.sock"):
        await asyncio.Future()  # until Ctrl-C


asyncio.run(main(*sys.argv[1:]))

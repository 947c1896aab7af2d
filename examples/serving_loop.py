"""Concurrent multi-turn chats, served by a prefill process that streams KV to a decode process.

    python examples/serving_loop.py --conversations 20 --fault-rate 0.2 --cancel-rate 0.2 --check

This file plays the clients. The server is in serving/: read worker.py first. It needs the `demo` extra.
"""

import argparse
import asyncio
import random
import sys
from contextlib import aclosing, suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

import uvloop
from serving.messages import Request, Settings
from serving.router import Router, WorkerError, open_router

from kvferry.transport.faults import KINDS

SYSTEM = (
    "You work at the information desk of a ferry. The crossing takes forty minutes, and boats leave every hour from "
    "six in the morning. Bicycles travel free. The cafe on the upper deck sells tea, coffee and sandwiches. "
    "Dogs must stay on the lower deck. Answer in one short sentence."
)
QUESTIONS = (
    "How long does the crossing take?",
    "When does the first boat leave?",
    "What does a bicycle cost?",
    "What can I buy in the cafe?",
    "Where can my dog go?",
    "How often do the boats leave?",
)


class Turn(NamedTuple):
    request: Request
    answer: list[int]


async def converse(router: Router, tokenizer: Any, number: int, options: argparse.Namespace) -> list[Turn]:
    rng, turns = random.Random(number), []
    chat = [{"role": "system", "content": SYSTEM}]
    stop = [[tokenizer.eos_token_id], *(tokenizer.encode(text, add_special_tokens=False) for text in options.stop)]
    for _ in range(options.turns):
        question = f"I am passenger {number}. {rng.choice(QUESTIONS)}"
        chat.append({"role": "user", "content": question})
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        request = Request(tokens, options.max_new_tokens, stop)
        if rng.random() < options.cancel_rate:  # an impatient client gives up, and asks again
            with suppress(TimeoutError):
                await asyncio.wait_for(ask(router, request), 10 ** rng.uniform(-2, 1))
        answer, reused = await ask(router, request)
        chat.append({"role": "assistant", "content": tokenizer.decode(answer)})
        print(f"{question} -> {chat[-1]['content']!r} (reused {reused} of {len(tokens)} tokens)", flush=True)
        turns.append(Turn(request, answer))
    return turns


async def ask(router: Router, request: Request) -> tuple[list[int], int]:
    answer = []
    async with aclosing(router.generate(request)) as updates:
        async for update in updates:
            answer += update.tokens
    return answer, update.reused_tokens


async def run(options: argparse.Namespace, tokenizer: Any) -> list[Turn]:
    faults = dict.fromkeys(KINDS, options.fault_rate / len(KINDS))
    async with open_router(Settings(options.model, options.pool_tokens, faults=faults)) as router:
        async with asyncio.TaskGroup() as tasks:
            chats = [tasks.create_task(converse(router, tokenizer, n, options)) for n in range(options.conversations)]
        for worker in router.prefill, router.decode:
            report = await worker.report()
            stats = report.pop("engine")
            report |= {name: stats[name] for name in ("sends", "receives", "faults_injected", "repairs")}
            print(f"{worker.name}:", ", ".join(f"{name} {value}" for name, value in report.items() if value))
    return [turn for chat in chats for turn in chat.result()]


def matches_single_process(model: Any, turn: Turn) -> bool:
    """Whether the answer is the model's own greedy one. One call without a cache gives its choice at each position."""
    import torch

    request, answer = turn
    tail = [[]] if len(answer) == request.max_new_tokens else request.stop
    for generated in (answer + stop for stop in tail):
        with torch.no_grad():
            ids = torch.tensor([request.tokens + generated[:-1]])
            if model(ids, use_cache=False, logits_to_keep=len(generated)).logits[0].argmax(-1).tolist() == generated:
                return True
    return False


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's hub name or folder")
    add("--conversations", type=int, default=4)
    add("--turns", type=int, default=2)
    add("--max-new-tokens", type=int, default=24)
    add("--stop", action="append", default=[], metavar="TEXT", help="a stop sequence, matched as tokens; repeatable")
    add("--pool-tokens", type=int, default=4096, help="the size of each worker's pool")
    add("--fault-rate", type=float, default=0.0, help="the share of transferred chunks that get a fault, from 0 to 1")
    add("--cancel-rate", type=float, default=0.0, help="the share of turns whose client is impatient, from 0 to 1")
    add("--check", action="store_true", help="compare every answer with the model's own, in this process")
    options = parser.parse_args(argv)
    if find_spec("transformers") is None:
        parser.error("this example needs transformers: install kvferry's `demo` extra")

    from transformers import AutoTokenizer  # not at the top, since each worker imports this file again

    try:
        turns = uvloop.run(run(options, AutoTokenizer.from_pretrained(options.model)))
    except* (WorkerError, ValueError, OSError) as errors:
        sys.exit(f"error: {errors.exceptions[0]}")
    except* KeyboardInterrupt:
        sys.exit(130)
    if not options.check:
        return 0
    from serving.worker import load_model

    model = load_model(options.model)
    matching = sum(matches_single_process(model, turn) for turn in turns)
    print(f"{matching} of {len(turns)} answers match a single process")
    return int(matching < len(turns))


if __name__ == "__main__":
    sys.exit(main())

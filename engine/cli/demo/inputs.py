"""What the demo serves, and which transfers it damages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

NOTICE = """Answer in one short sentence, using this notice.

The Heron is a ferry that sails between Northwick and Gull Island. The crossing takes forty minutes. The first boat \
leaves Northwick at seven in the morning, and the last boat returns at nine in the evening. A ticket costs twelve \
dollars. Children under five travel free. Bicycles are welcome on the lower deck, and dogs must stay on a lead. The \
cafe on the upper deck sells tea, coffee and sandwiches. In a storm the ferry stays in the harbour."""

QUESTIONS = (
    "What is the Heron?",
    "How many minutes does the crossing take?",
    "What does the cafe on the upper deck sell?",
    "When does the first boat leave Northwick?",
)


class DemoSettings(NamedTuple):
    """What the three processes share."""

    model: str
    max_new_tokens: int
    transport: Literal["auto", "shm", "tcp"]
    fault: str | None
    store: str | None


class DemoRequest(NamedTuple):
    title: str
    prompt: str
    fault_limit: int | None
    """How many chunks the fault may hit. None is all of them, repairs included, which forces a recompute."""


def make_requests(prompts: Sequence[str] | None, *, faulty: bool) -> list[DemoRequest]:
    titled = [(p, p) for p in prompts] if prompts else [(q, f"{NOTICE}\n\nQuestion: {q}") for q in QUESTIONS]
    limits: list[int | None] = [0] * len(titled)
    if faulty:
        first = int(len(titled) > 2)  # a clean transfer comes first, if there are enough to spare one
        limits[first : first + 2] = 1, None
    return [DemoRequest(title, prompt, limit) for (title, prompt), limit in zip(titled, limits, strict=False)]

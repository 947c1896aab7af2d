"""One HTTP call as vLLM's front end passes it to the engine core: a request for each sample of each prompt."""

from typing import NamedTuple

from vllm.v1.engine import FinishReason
from vllm_draws import MAX_OUTPUT_TOKENS
from vllm_runner import Script


class Body(NamedTuple):
    """What a router sends to both instances. `key` is its X-Request-Id."""

    key: str
    prompts: list[Script]
    samples: int
    chat: bool


class Child(NamedTuple):
    name: str
    prompt: int
    wait_steps: int  # after the child before it
    late: bool  # it comes only when a sibling has ended


class Call:
    """`outputs` has the last output of each child that the front end has seen, in the order in which they ended."""

    def __init__(self, world, side, body, params=None, max_tokens=None, wait_steps=0):
        self._world, self._params, rng = world, params, world.rng
        self.instance, self.body = world.instances[side], body
        self._max_tokens = max_tokens or rng.choice([1, 2, 5, MAX_OUTPUT_TOKENS])
        self._marker_name, self._always_marks = f"{rng.getrandbits(128):032x}", rng.random() < 0.5
        self._media_numbers = [self.instance.number_media(script) for script in body.prompts]
        self._unsent, self.sent, self.outputs = self._draw_children(rng), [], {}
        self._waited_steps, self._aborted = -wait_steps, False

    def _draw_children(self, rng):
        """A prompt's samples come in order, and nothing orders the prompts."""
        key, prompts, samples, chat = self.body
        names = [f"chatcmpl-{key}" if chat else f"cmpl-{key}-{index}" for index in range(len(prompts))]
        names = [f"{name}-{rng.getrandbits(32):08x}" for name in names]
        order, children = [prompt for prompt in range(len(prompts)) for _ in range(samples)], []
        if rng.random() < 0.3:
            rng.shuffle(order)
        for index, prompt in enumerate(order):
            name = f"{order[:index].count(prompt)}_{names[prompt]}" if samples > 1 else names[prompt]
            wait_steps, late = (rng.choice([0, 0, 1, 3]), rng.random() < 0.15) if index else (0, False)
            children.append(Child(name, prompt, wait_steps, late))
        return children

    @property
    def lost(self):
        return self._world.instances[self.instance.name] is not self.instance

    @property
    def done(self):
        return self._aborted or self.lost or not (self._unsent or self.open_names)

    @property
    def open_names(self):
        return [child.name for child in self.sent if child.name not in self.outputs]

    @property
    def has_output_in_flight(self):
        return any(name in self.instance.ended for name in self.open_names)

    @property
    def may_be_declined(self):
        """Whether a prefill instance can't stop this call's prompts where a model with state needs it to."""
        cuts = [(script.prompt_tokens - self._world.model.held_back, script.media) for script in self.body.prompts]
        return self._max_tokens > 1 or any(cut < 1 or any(sum(it[:2]) > cut for it in media) for cut, media in cuts)

    @property
    def returned_params(self):
        """Of all the children's, only those of the first prompt's last sample leave the server."""
        first = {child.name for child in self.sent if child.prompt == 0}
        outputs = [output for name, output in self.outputs.items() if name in first]
        return outputs[-1].kv_transfer_params if outputs and not (self._aborted or self.lost) else None

    def advance(self):
        """Once between two steps of the instance."""
        if self.done:
            return
        waiting = set(self.open_names)
        for name in [name for name in self.instance.ended if name in waiting]:
            self._receive(name, self.instance.ended[name])
        while self._unsent and self._waited_steps >= (child := self._unsent[0]).wait_steps:
            if child.late and not self.outputs:
                break
            self._send(self._unsent.pop(0))
        self._waited_steps += 1
        if self.done and any(output.finish_reason == FinishReason.ERROR for output in self.outputs.values()):
            self._mark_if(self._always_marks)

    def _send(self, child):
        script = self.body.prompts[child.prompt]
        shown = script._replace(tokens=script.tokens[:2])
        self._world.trace(f"{self.instance.name} gets {child.name}: {shown}, {self._max_tokens} more, {self._params}")
        self.instance.add(child.name, script, self._max_tokens, self._params, self._media_numbers[child.prompt])
        self.sent.append(child)
        self._waited_steps = 0
        self._world.counts.update({"requests": 1, "late samples": child.late and self.body.samples > 1})

    def _receive(self, name, output):
        self.outputs[name], instance = output, self.instance
        self._world.trace(f"{instance.name} ends {name}: {output.finish_reason!r}, from {instance.resumed_at(name)}")
        if output.finish_reason == FinishReason.ERROR:
            assert instance.setup.policy == "fail" and self._loads, f"{name} fails, and should be computed again"
            assert self._world.disturbed or self._world.streams_may_fail(), f"{name} fails for no reason"
            self._world.counts["requests failed by policy"] += 1

    @property
    def _loads(self):
        return bool(self._params and self._params.get("do_remote_prefill"))

    def abort(self):
        """The client has gone. The core hears of the children whose end the front end has not seen.

        The marker follows unless the answer was a stream. Without it nothing would tell the connector of a prompt that
        never arrived, so it always follows then.
        """
        if self.done:
            return
        if self.has_output_in_flight:
            self._world.note(f"aborts of a {self.instance.name} request that has just finished", self.body.key)
        self._world.note(f"aborts on {self.instance.name}", self.open_names)
        if self.open_names:
            self.instance.core.abort_requests(self.open_names)
        self._aborted = True
        self._mark_if(self._always_marks or len({child.prompt for child in self.sent}) < len(self.body.prompts))

    def _mark_if(self, wanted):
        """vLLM's front end tells the connector of a call that it has rejected or given up, in one empty request."""
        if wanted and self._loads:
            self._world.note("markers after requests" if self.sent else "markers alone", self.body.key)
            self.instance.add(self._marker_name, Script([0], 1), 1, self._params, abort_immediately=True)

"""Clients, and the routers that take their calls to the two instances in turn or at once."""

from vllm_calls import Body, Call

PREFILL = {"do_remote_decode": True}
IDENTITY = "remote_engine_id", "remote_host", "remote_port", "tp_size"


class Clients:
    """`identity` is what a router that streams remembers of the prefill instance's last ticket."""

    def __init__(self, world):
        self.world, self.rng, self.identity = world, world.rng, None

    def client(self):
        script = self.world.scripts.draw()
        yield from self.world.delay(12)
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            yield from self.ask(script)
            script = self.world.scripts.next_turn(script)

    def ask(self, script):
        rng, world = self.rng, self.world
        prompts = world.scripts.as_list(script, 1 if script.media else rng.choice([1, 1, 1, 1, 2, 3]))
        samples, max_tokens = rng.choice([1, 1, 1, 2, 3]), 1 if rng.random() < 0.9 else rng.choice([2, 5])
        if rng.random() < 0.25:
            yield from self.alone(rng.choice(list(world.setups)), prompts, samples, may_abort=True)
            return
        body = theirs = self.body(prompts, samples)
        if not world.calm and rng.random() < 0.12:
            world.disturb("tickets sent with another request")
            other = world.scripts.lookalike(script)
            others = (it._replace(salt=other.salt, adapter=other.adapter) for it in prompts[1:])
            theirs = body._replace(prompts=[other, *others])
        pushes = rng.random() < 0.8
        if pushes and self.identity:
            yield from self.drive(*self.both(body, theirs, max_tokens), may_abort=True)
            return
        if not (params := (yield from self.prefill(body, max_tokens, pushes=pushes, may_abort=True))):
            return
        yield from world.delay(rng.choice([0, 0, 30]))
        if world.hasty and rng.random() < 0.2:
            world.note("tickets abandoned")
        elif rng.random() < 0.06:
            Call(world, "decode", theirs, params).abort()  # the front end rejects it
        else:
            for _ in range(2 if world.hasty and rng.random() < 0.2 else 1):  # a router may try again
                yield from self.drive(self.decode(theirs, params), may_abort=True)

    def body(self, prompts, samples=1):
        """Only a chat has media, and only a completion has a list of prompts."""
        chat = len(prompts) == 1 and bool(prompts[0].media or self.rng.random() < 0.4)
        key = f"{self.rng.getrandbits(128):032x}"
        if self.rng.random() < 0.5:  # as vllm-router writes it
            key = f"___prefill_addr_127.0.0.1:8100___decode_addr_127.0.0.1:8200_{key}"
        return Body(key, prompts, samples, chat)

    def alone(self, side, prompts, samples=1, *, may_abort=False):
        call = Call(self.world, side, self.body(prompts, samples))
        yield from self.drive(call, may_abort=may_abort)
        return call

    def prefill(self, body, max_tokens=1, *, pushes=False, may_abort=False):
        """Returns the params for decode. A router that `pushes` keeps only the identity of a streaming instance."""
        call = self._prefill_call(body, max_tokens)
        yield from self.drive(call, may_abort=may_abort)
        if (params := call.returned_params) and params.get("transfer_mode") == "push":
            self.identity = {name: params[name] for name in IDENTITY}
            return self._pushed(body) if pushes else params
        return params

    def decode(self, body, params, wait_steps=0):
        self.world.counts["prompts sent to decode"] += len(body.prompts)
        return Call(self.world, "decode", body, params, wait_steps=wait_steps)

    def both(self, body, theirs, max_tokens=1):
        """The two calls of a router that does not wait for prefill. Either may arrive first."""
        waits = self.rng.sample([0, self.rng.choice([0, 1, 4, 20])], 2)
        self.world.note("calls to both instances at once", body.key)
        self.world.streamed.append(call := self._prefill_call(body, max_tokens, waits[0]))
        return call, self.decode(theirs, self._pushed(body), waits[1])

    def _prefill_call(self, body, max_tokens, wait_steps=0):
        if self.rng.random() < 0.5:
            body = body._replace(prompts=[self.world.scripts.sampled_again(script) for script in body.prompts])
        return Call(self.world, "prefill", body, PREFILL, max_tokens, wait_steps)

    def _pushed(self, body):
        return {"do_remote_prefill": True, "do_remote_decode": False, **self.identity, "remote_request_id": body.key}

    def drive(self, *calls, may_abort=False):
        """Until the calls end, or their client gives up at some step or just as a request ends."""
        rng = self.rng
        gives_up = may_abort and rng.random() < 0.16
        patience, at_an_end = rng.randint(0, 8), rng.random() < 0.35
        while not all(call.done for call in calls):
            due = any(call.has_output_in_flight for call in calls) if at_an_end else patience <= 0
            if gives_up and due and self._can_be_noticed(calls):
                for call in calls:
                    call.abort()
                return
            patience -= 1
            for call in calls:
                call.advance()
            yield

    def _can_be_noticed(self, calls):
        """The abort of a call to prefill alone reaches no engine if no request is open. Then its leases run out."""
        return self.world.hasty or any(call.open_names or call.instance.name == "decode" for call in calls)

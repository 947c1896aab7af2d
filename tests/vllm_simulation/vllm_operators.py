"""Maintenance under traffic: pauses, new weights and adapters, resets, restarts and damaged files."""

from vllm_runner import ADAPTER_FILE


class Operators:
    def __init__(self, world, clients):
        self.world, self.clients, self.rng = world, clients, world.rng

    def restart(self, sides):
        """The first requests with media come again, with other media, which a counter would name alike."""
        old = [self.world.instances[side] for side in sides]
        if "prefill" in sides:
            self.clients.identity = None  # or decode would dial a port that was given up
        for instance in old:
            self.world.note("restarts", instance.name)
            self.world.instances.pop(instance.name).close()
            self.world.start(instance.name, instance.weights)
        for instance in old:
            for script in instance.media_scripts[:2]:
                yield from self.clients.alone(instance.name, [self.world.scripts.with_other_media(script)])

    def operator(self, side, weights):
        rng = self.rng
        yield from self.world.delay(30)
        instance, choice = self.world.instances[side], rng.random()
        if choice < 0.15:
            self.reset(instance)
        elif choice < 0.3 and side == "decode" and self.world.hasty:
            yield from self.restart([side])
        elif choice < 0.3:
            self.damage_store()
        else:
            yield from self.maintain(instance, weights if choice < 0.75 else None)

    def rollout(self, weights):
        """Both instances get the same weights while a request holds KV, and they keep their requests and caches."""
        last = self.rng.choice(list(self.world.setups))
        for side in sorted(self.world.setups, key=last.__eq__):
            instance = self.world.instances[side]
            for _ in range(40 if side == last else 0):
                if any(request.num_computed_tokens for request in instance.unfinished()):
                    break
                yield
            yield from self.maintain(instance, weights, "keep", clears=False)

    def pause_both(self, weights):
        """The decode instance stays paused, with tickets in its queue, until the prefill instance has resumed."""
        yield from self.world.delay(20)
        self.world.disturb("pauses of both instances")
        meanwhile = self.maintain(self.world.instances["prefill"], weights)
        yield from self.maintain(self.world.instances["decode"], weights, meanwhile=meanwhile)

    def maintain(self, instance, weights, mode=None, *, clears=None, meanwhile=()):
        """A pause, in which the weights are replaced if `weights` names any."""
        rng, core = self.rng, instance.core
        mode = mode or rng.choice(["abort", "wait", "keep"])
        clears = rng.random() < 0.7 if clears is None else clears
        self.world.disturb("pauses", f"{instance.name}: {mode}, {clears=}")
        try:
            pending = core.pause_scheduler(mode, clears)
            while pending is not None and not pending.done():
                yield
            if pending is not None:
                pending.result()
        except RuntimeError as error:
            if mode != "keep" or "waiting for remote KV" not in str(error):  # vLLM's own limit
                raise
            self.world.disturb("pauses refused", instance.name)
            core.resume_scheduler()
            return
        yield from meanwhile
        yield from self.world.delay(3)
        if weights is None and clears and rng.random() < 0.3:
            self.world.disturb("adapters replaced", instance.name)
            (self.world.adapter_path / ADAPTER_FILE).write_text(f"adapter {next(self.world.numbers)}")
            instance.reload_adapter()
        elif weights is None:
            self.world.disturb("pauses that change nothing", instance.name)
        else:
            self.world.disturb(
                "weight changes" if weights != instance.weights else "reloads", f"{instance.name} {weights}"
            )
            instance.load_weights(weights)
            yield from self.world.delay(3)
        if rng.random() < 0.5:
            self.reset(instance)
        core.resume_scheduler()

    def reset(self, instance):
        """vLLM refuses while a request holds blocks, and resets the connector all the same."""
        external = self.rng.random() < 0.7
        done = instance.core.reset_prefix_cache(False, external)
        self.world.disturb("resets" if done else "resets refused", f"{instance.name}, {external=}")

    def damage_store(self):
        files = sorted(self.world.store_path.glob("**/entries/*/*.safetensors"))  # a draft may still be empty
        for file in self.rng.sample(files, min(2, len(files))):
            self.world.disturb("files damaged", file)
            try:
                with file.open("r+b") as opened:
                    opened.seek(-16, 2)
                    opened.write(b"not a row at all")
            except FileNotFoundError:  # evicted meanwhile
                continue

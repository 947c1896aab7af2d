"""Links between simulated processes. A healthy one keeps order and loses nothing, as the real ones do."""

from msgspec.structs import replace

from kvferry.engine.protocol.messages import CODEC, Ack, Done, Fetch, Result


class End:
    """One end of a link. An accepted one gets its number when it is first heard from."""

    def __init__(self, process, number=None):
        self.process, self.number = process, number
        self.far = None
        self.backlog = []
        self.open = True
        self.deaf = False  # what is still on its way here is lost
        self.clear_s = 0.0  # when all that was sent here will have arrived
        self.results = {}  # the last one sent of each size in each span

    def __repr__(self):
        return f"link {self.number}"


class Network:
    def __init__(self, world):
        self._world, self._random = world, world.random
        self._listeners = {}
        self._dialling = {}
        self._encodes = world.random() < 0.1  # the codec is too slow for every seed
        self.links = []
        self.lossy = []

    def listen(self, address, process):
        self._listeners[address] = process
        for end in self._dialling.pop(address, ()):
            self.dial(end, address)

    def dial(self, end, address):
        listener = self._listeners.get(address)
        if listener is None or not listener.alive:
            self._dialling.setdefault(address, []).append(end)
            if self._world.shares and self._random() < 0.5:  # or else its machine has gone, and nothing answers
                end.process.post(self._latency_s(), end.process.node.senders.refused, end.number)
        elif end.open and end.process.alive:
            end.far = End(listener)
            end.far.far = end
            self.links.append(end)
            self.send(end, end.backlog)

    def send(self, end, messages):
        if end.far is None:
            end.backlog += messages
            return
        if self._encodes:
            messages = [message for frame in CODEC.encode(messages) for message in CODEC.decode(frame)]
        if self._world.frame_faults:
            messages = [each for message in messages for each in self._mistreat(end, message)]
        self._in_order(end.far, end.far.process.heard, messages)

    def close(self, end):
        """The far end finds out after it has read some, or all, of what was on its way."""
        end.open = False
        if (far := end.far) is not None:
            if self._random() < 0.5:
                self._world.at(self._latency_s(), setattr, far, "deaf", True)
            self._in_order(far, far.process.lost, "the connection closed")

    def cut(self, end):
        end.deaf = end.far.deaf = True
        for each in end, end.far:
            each.process.post(self._latency_s() * (1 + 100 * (self._random() < 0.3)), each.process.lost, each, "cut")

    def _latency_s(self):
        return 0.0001 + 0.002 * self._random()

    def _in_order(self, end, event, argument):
        end.clear_s = max(end.clear_s + 1e-6, self._world.now_s + self._latency_s())
        end.process.post(end.clear_s - self._world.now_s, event, end, argument)

    def _mistreat(self, end, message):
        """What arrives in this message's place."""
        world, far = self._world, end.far
        if type(message) is Result:
            twin = end.results.get(kind := (message.id, message.attempt, message.span, message.size_bytes))
            end.results[kind] = message
            if twin and world.fault(world.twin_faults, ("skip and duplicate",)):  # so the totals still add up
                self._in_order(end, end.process.heard, [Ack(message.chunk)])
                return [twin]
            match world.fault(world.chunk_faults, ("skip", "duplicate", "replay", "garble")):
                case "skip":
                    self._in_order(end, end.process.heard, [Ack(message.chunk)])
                    return []
                case "duplicate":
                    return [message, message]
                case "replay":
                    far.process.post(0.02 * self._random(), far.process.heard, far, [message])
                case "garble":
                    return [self._garbled(message)]
        elif isinstance(message, Fetch) and message.attempt:  # an earlier attempt's result arrives during this one
            earlier = [result for result in far.results.values() if result.id == message.id]
            if earlier and world.fault(world.chunk_faults, ("replay",)):
                end.process.post(self._latency_s(), end.process.heard, end, [world.pick(earlier)])
        elif type(message) is Done and world.fault(world.frame_faults, ("wrong total",)):
            return [replace(message, size_bytes=world.pick((0, message.size_bytes + 8, 2 * message.size_bytes)))]
        match world.fault(world.frame_faults, ("drop", "duplicate", "reorder", "delay")):
            case "drop":
                self.lossy.append(end)
                return []
            case "duplicate":
                return [message, message]
            case "reorder":
                self.lossy.append(end)
                far.process.post(world.pause_s(), far.process.heard, far, [message])
                return []
            case "delay":
                far.clear_s = max(far.clear_s, world.now_s) + world.pause_s()
        return [message]

    def _garbled(self, result):
        """A result that attests something else than what was read."""
        changes = (
            {"digests": result.digests[::-1]},
            {"digests": result.digests[8:]},
            {"size_bytes": 0},
            {"span": result.span ^ 1},
            {"start": result.start + 1, "stop": result.stop + 1},
        )
        return replace(result, **self._world.pick(changes))

"""The promises, checked at each action that could break one."""

from sim_model import BLOCKS, MAX_TOKENS

from kvferry.engine.protocol import actions as a
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.messages import Broken, Fetch, Key, Release, Role
from kvferry.engine.verdict import Reason

_SLACK_S = 0.01  # the ticks of a few timers
_OWN_DECISION = 1 << 62  # from this number on, a rank has decided without rank 0


class Violation(Exception):
    """Its message begins with the promise that was broken."""


def _damaged(outcome):
    return any(each.what == "cached block" for each in outcome.evidence)


class Referee:
    def __init__(self, world):
        self._world = world
        self._verdicts = {}
        self._rounds = {}
        self._fetchers = {}  # by a sender and an id: the ends of their links
        self._breaks = {}  # by a process and a key: what rank 0 said while that call was pending
        self._unconfirmed = {}  # by a process: its key and tokens, for each cancel that it ended by itself
        self._late_damage = set()
        self.receives = {}  # by id: each rank's call, in all of its lives

    def fetched(self, process, fetch):
        call = process.calls[Key(Role.RECEIVE, fetch.id)]
        call.attempt = fetch.attempt
        if (
            fetch.attempt > process.config.max_repairs + call.loading * MAX_TOKENS
        ):  # a store may shrink, but not forever
            raise Violation(f"no end: {process.name} is at attempt {fetch.attempt} of {fetch.id}")

    def heard(self, process, end, message):
        """On a rank other than 0, an offer is unfetched again once all its fetchers have given up."""
        if type(message) is Broken:
            self._breaks |= {(process, key): message for key in process.calls}
        elif type(message) is Fetch:
            self._fetchers.setdefault((process, message.id), set()).add(end)
        elif type(message) is Release and message.outcome.reason in (Reason.CANCELLED, Reason.DUPLICATE_ID):
            (fetchers := self._fetchers.get((process, message.id), set())).discard(end)
            call = process.calls.get(Key(Role.SEND, message.id))
            if call is not None and process.config.rank and not any(each.open for each in fetchers):
                call.started = None

    def began(self, process, job):
        """The call that a new job belongs to."""
        call = process.calls.get(job.key)
        if call is None or call.snapshot is None:
            raise Violation(f"pages: {process.name} starts a copy for {job.key.id}, which holds no pages")
        call.start_clock()
        if type(job) is a.Scatter:
            group = job.route.group
            if job.result.attempt != call.attempt:
                raise Violation(f"stale frame: {process.name} takes attempt {job.result.attempt} for {call.attempt}")
            if group.kind != "state" and job.rows.start < call.snapshot.valid // group.row_tokens:
                raise Violation(f"pages: {process.name} rewrites {job.rows} of {job.key.id}'s valid prefix")
        return call

    def cached(self, process, blocks):
        for block in blocks:
            if block.digests is not None:
                self._world.counts["blocks cached with the digests that they came with"] += 1
                if block.digests != process.pool.block_digests(block):
                    raise Violation(f"digests: {process.name} keeps wrong ones for {block}")

    def resumes(self, call, tokens, who):
        if (group := call.pool.wrong_group(call.request.wanted, call.extent.blocks, tokens)) is not None:
            raise Violation(f"wrong bytes: {who} {tokens} tokens of {call.key.id} on {call.process.name}, in {group!r}")

    def finished(self, process, finish):
        call, outcome = process.calls.get(finish.key), finish.outcome
        name = f"{finish.key.role} {finish.key.id} on {process.name}"
        if call is None:
            raise Violation(f"one outcome: {name} ends twice")
        if call.copies:
            raise Violation(f"pages: {name} is done while {call.copies} of its copies run")
        if call.must_verify and (outcome.reason is not None or outcome.repairs):
            raise Violation(f"clean transfer: {name} ends with {outcome}")
        self._in_time(call, name)
        self._agree(call, finish, name)
        if finish.key.role is Role.RECEIVE:
            self._admit(call, outcome, name)
        elif outcome.reason is None and not call.saving:
            self._delivered(finish.key.id, name)
        ending = outcome.reason or ("repaired" if outcome.repairs else "verified")
        self._world.counts[f"{finish.key.role}: {ending}"] += 1

    def _delivered(self, transfer_id, name):
        key = Key(Role.RECEIVE, transfer_id)
        decisions = [each.process.node.barrier.decisions.get(key) for each in self.receives.get(transfer_id, ())]
        if not any(decision and decision.outcome.reason is None for decision in decisions):
            raise Violation(f"verdict: {name} is verified, and no receiver is")

    def _in_time(self, call, name):
        if call.started is not None:
            (started_s, frozen_s), process = call.started, call.process
            timeout_s = process.config.timeout_s
            grace_s = limits.leader_grace_s(timeout_s) if process.config.rank else limits.BARRIER_GRACE_S
            excused_s = call.longest_copy_s + process.frozen_s - frozen_s + _SLACK_S
            if (took_s := self._world.now_s - started_s) > timeout_s + grace_s + excused_s:
                raise Violation(f"deadline: {name} took {took_s:.3f} s")

    def _agree(self, call, finish, name):
        """A rank may differ only if its group broke or rank 0 left its cancel unanswered, and it admits nothing."""
        group, outcome = call.process.node.group, finish.outcome
        floor = call.snapshot.floor if call.snapshot is not None and finish.key.role is Role.RECEIVE else 0
        # A rank that was turned away may be whole again by the time that a slow copy lets its handle end.
        broken = group.broken or self._breaks.get((call.process, finish.key))
        alone = broken is not None and outcome[1:3] == (broken.reason, broken.detail)
        unconfirmed = finish.number >= _OWN_DECISION and outcome.reason is Reason.CANCELLED and not group.leads
        if (alone or unconfirmed) and outcome.tokens > floor:
            raise Violation(f"agreement: {name} has decided alone, and admits {outcome.tokens} tokens")
        if outcome.reason is Reason.RANK_LOST and broken is None:
            raise Violation(f"verdict: {name} has lost a rank, and its group is whole")
        if unconfirmed and finish.key.role is Role.RECEIVE:
            self._unconfirmed.setdefault(call.process, []).append((finish.key, outcome.tokens))
        if unconfirmed or (alone and not group.leads):
            return
        decision = call.process.node.barrier.decisions[finish.key]
        if _damaged(outcome) and not _damaged(decision.outcome):  # it was found after the decision
            self._late_damage.add(call.process)
            return
        reason, tokens, its_floor = self._verdicts.setdefault(
            (group.owner, finish.key), (outcome.reason, outcome.tokens, floor)
        )
        # Without every rank's ballot, each may keep only a cached prefix of its own.
        excused = floor != its_floor and outcome.tokens <= floor and tokens <= its_floor and reason is not None
        if reason != outcome.reason or (tokens != outcome.tokens and not excused):
            raise Violation(f"agreement: {name} ends with {outcome[:2]}, and another rank with {tokens, reason}")

    def _admit(self, call, outcome, name):
        if outcome.reason is None:
            meta = None if call.loading else call.key.id.encode()
            if (outcome.tokens, outcome.meta) != (len(call.request.wanted.tokens), meta):
                raise Violation(f"verdict: {name} is verified with {outcome}")
        if outcome.tokens <= (call.snapshot.floor if call.snapshot is not None else 0) and outcome.reason is not None:
            return
        owner = call.process.node.group.owner
        ranks = [each for each in self.receives[call.key.id] if each.process.node.group.owner == owner]
        if len(ranks) < call.process.config.size or any(each.snapshot is None for each in ranks):
            raise Violation(f"agreement: {name} admits {outcome.tokens} tokens before every rank has started")
        self.resumes(call, outcome.tokens, "the verdict gave")
        for each in (each for each in ranks if each is not call and each.outcome is None):
            if group := each.pool.wrong_group(each.request.wanted, each.extent.blocks, outcome.tokens):
                raise Violation(f"agreement: {name} admits tokens whose {group!r} {each.process.name} lacks")

    def settled(self, process, settled):
        group, own = process.node.group, process.rounds.pop(settled.round)
        if not set(settled.tags) <= set(own):
            raise Violation(f"agreement: {process.name} settles a transfer that it has not finished")
        if group.broken is None and self._rounds.setdefault((group.owner, settled.round), settled.tags) != settled.tags:
            raise Violation(f"agreement: {process.name} settles {settled.tags}, unlike another rank")

    def all_ended(self, process):
        if left := [*process.calls, *process.rounds]:
            raise Violation(f"no end: {process.name} still waits for {left}")

    def caches_agree(self, process):
        """If the others admitted what a rank has ended by itself, that rank must know that its group is broken."""
        group = process.node.group
        if process in self._late_damage and process.config.size > 1 and group.broken is None:
            raise Violation(f"agreement: {process.name} alone has dropped a damaged block, and its group is whole")
        for key, own_tokens in self._unconfirmed.get(process, ()):
            reason, tokens, floor = self._verdicts.get((group.owner, key), (Reason.CANCELLED, 0, 0))
            if group.broken is None and (reason is None or tokens > max(floor, own_tokens)):
                raise Violation(f"agreement: {process.name} has cancelled {key.id}, which its group admitted")

    def nothing_leaked(self, process):
        node = process.node
        held = node.holdings() | {"timers": node.next_deadline_s() is not None}
        if cache := process.cache:
            held |= {f"{name} blocks": BLOCKS - free for name, free in cache.free_blocks.items()}
        if leaked := {what: count for what, count in held.items() if count}:
            raise Violation(f"leak: {process.name} still holds {leaked}")

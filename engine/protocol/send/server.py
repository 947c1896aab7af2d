"""Greets receivers, and matches their claims with offers in either order."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache, partial

from kvferry.engine.index import BlockIndex
from kvferry.engine.layout.plan import Route, parse_route
from kvferry.engine.protocol import limits
from kvferry.engine.protocol.context import Context
from kvferry.engine.protocol.group.barrier import Barrier
from kvferry.engine.protocol.group.membership import Membership
from kvferry.engine.protocol.messages import (
    Ack,
    Area,
    Ballot,
    Bye,
    Claim,
    EndRead,
    Fetch,
    Find,
    Hello,
    Key,
    Outcome,
    Read,
    Refuse,
    Release,
    Role,
    ToSender,
    Weight,
    Welcome,
)
from kvferry.engine.protocol.send.chunks import ChunkScheduler
from kvferry.engine.protocol.send.offer import Client, Offer, Refusal, across, refusal
from kvferry.engine.protocol.send.shared import SharedServer
from kvferry.engine.protocol.transfer import Transfer
from kvferry.engine.verdict import Reason


class OfferServer:
    def __init__(
        self,
        context: Context,
        group: Membership,
        barrier: Barrier,
        transfers: Mapping[Key, Transfer],
        shared: BlockIndex | None,
    ) -> None:
        self._context = context
        self._config = config = context.config
        self._group = group
        self._barrier = barrier
        self._transfers = transfers
        self._route = lru_cache(1024)(partial(parse_route, spec=config.spec, shard=config.shard))
        self._ungreeted: list[int] = []
        self.access = b""
        """How receivers reach this rank's bytes. It is set once the planes listen, before any link opens."""
        self.parked_bytes = 0
        self.parked: dict[str, dict[Client, Claim | Fetch]] = {}  # requests whose offers have not come yet
        self.clients: dict[int, Client] = {}
        self.chunks = ChunkScheduler(context)
        self.shared = SharedServer(context, self.chunks, shared)

    def handle(self, link: int, message: ToSender) -> None:
        client = self.clients.get(link)
        if client is None:
            self._meet(link, message)
            return
        client.heard_s = self._context.now_s
        if isinstance(message, Ack):
            self.chunks.on_ack(client, message.chunk)
        elif isinstance(message, Find):
            self.shared.find(client, message)
        elif isinstance(message, Read):
            self._read(client, message)
        elif isinstance(message, EndRead):
            self.shared.end(client, message.id)
        elif isinstance(message, Claim | Fetch):
            self._request(client, message)
        elif isinstance(message, Release):
            self._unpark(client, message.id)
            offer = self._transfers.get(Key(Role.SEND, message.id))
            if isinstance(offer, Offer) and offer.owner is None:  # an incompatible receiver claims nothing
                offer.receiver = client.address
            if self._group.leads:
                self.release(message)
            elif isinstance(offer, Offer) and client in offer.fetches:
                self._leave(client, offer, gave_up=message.outcome.reason in (Reason.DUPLICATE_ID, Reason.CANCELLED))

    def _meet(self, link: int, message: ToSender) -> None:
        if isinstance(message, Hello):
            self.clients[link] = Client(link, self._context.now_s, message.address[: limits.MAX_DETAIL_CHARS])
            self._ungreeted.append(link)
            self.greet()
        else:
            self._context.drop()
            self._context.send(link, Bye(Reason.PEER_LOST, "it had given this connection up"))

    def greet(self) -> None:
        """Rank 0 answers once it can list the whole group."""
        config, broken = self._config, self._group.broken
        members = self._group.roster if self._group.leads else ()
        if broken is not None:
            reply: Bye | Welcome = Bye(Reason.PEER_LOST, f"its group is broken: {broken.detail}")
        elif members is not None:
            reply = Welcome(
                incarnation=config.incarnation,
                single_use=config.single_use,
                spec=config.spec_wire,
                members=members,
                lease_s=config.lease_s,
                access=self.access,
                grain=self.shared.grain,
            )
        else:
            return
        links, self._ungreeted = self._ungreeted, []
        for link in links:
            self._context.send(link, reply)

    def offered(self, transfer_id: str) -> None:
        """An offer has come, or its end has been decided: answer those who asked early."""
        for client, request in list(self.parked.get(transfer_id, {}).items()):
            self._unpark(client, transfer_id)
            self._request(client, request)

    def link_lost(self, link: int, detail: str) -> None:
        client = self.clients.pop(link)
        if link in self._ungreeted:
            self._ungreeted.remove(link)
        for transfer_id in list(client.parked):
            self._unpark(client, transfer_id)
        offers = list(client.offers)
        for offer in offers:  # first, so that ending one offer starts no chunk of the next
            offer.leave(client, gave_up=False)
        self.shared.link_lost(client)
        for offer in offers:
            if self._group.leads:  # every receiving rank has a link to this one too
                offer.abort(Reason.PEER_LOST, f"a receiving rank is lost: {detail}")
            else:
                self.chunks.drop(client, offer)

    def _leave(self, client: Client, offer: Offer, *, gave_up: bool) -> None:
        offer.leave(client, gave_up=gave_up)
        self.chunks.drop(client, offer)

    def _request(self, client: Client, request: Claim | Fetch) -> None:
        key = Key(Role.SEND, request.id)
        offer, decision = self._transfers.get(key), self._barrier.decisions.get(key)
        if isinstance(offer, Offer):
            offer.end_if_outdated()
        try:
            if request.fingerprint != (spec := self._context.spec).fingerprint:
                model = spec.model[: limits.MAX_DETAIL_CHARS]
                self._context.send(client.link, Refuse(request.id, Reason.INCOMPATIBLE, "the specs differ", model))
            elif isinstance(offer, Offer) and offer.open:
                self._serve(client, offer, request)
            elif ended := (decision and decision.outcome) or (offer and offer.failure):
                self._context.send(client.link, refusal(request.id, ended))
            elif self._group.broken is not None:
                raise Refusal(Reason.PEER_LOST, f"its group is broken: {self._group.broken.detail}")
            else:
                self._park(client, request)
        except Refusal as refused:
            self._context.send(
                client.link, Refuse(request.id, refused.reason, refused.detail[: limits.MAX_DETAIL_CHARS])
            )

    def _serve(self, client: Client, offer: Offer, request: Claim | Fetch) -> None:
        offer.claim(client, request.owner)
        last = offer.fetches[client]
        if isinstance(request, Fetch) and (last is None or request.attempt > last.attempt):
            routes = self._routes(request)
            offer.accept(client, request, routes)
            self.chunks.serve(client, offer, request, routes)

    def _read(self, client: Client, read: Read) -> None:
        try:
            self.shared.read(client, read, self._routes(read))
        except Refusal as refused:
            self._context.send(client.link, Refuse(read.id, refused.reason, refused.detail[: limits.MAX_DETAIL_CHARS]))

    def _routes(self, fetch: Fetch) -> list[Route]:
        if fetch.area is not Area.POOL and fetch.area not in self.chunks.staging:
            raise Refusal(Reason.INCOMPATIBLE, f"the sender has no {fetch.area} staging")
        try:
            return [self._route(span.lanes) for span in fetch.spans]
        except ValueError as error:
            raise Refusal(Reason.COVERAGE, f"the fetch is outside the offer: {error}") from None

    def release(self, release: Release) -> None:
        """On rank 0: a receiving group has decided."""
        key = Key(Role.SEND, release.id)
        offer = self._transfers.get(key)
        tokens, reason, detail, evidence, repairs, _ = release.outcome
        detail, evidence = detail[: limits.MAX_DETAIL_CHARS], evidence[: limits.MAX_EVIDENCE]
        outcome = Outcome(tokens, reason and across(reason), detail, evidence, repairs)
        if isinstance(offer, Offer):
            if offer.owner in (None, release.owner):
                offer.release(outcome)
        elif offer is None and key not in self._barrier.decisions and self._group.broken is None:
            waiting = self.parked.get(release.id, {}).values()
            if all(request.owner == release.owner for request in waiting):
                self._barrier.vote(key, Ballot(outcome, Weight.RELAY), self._config.timeout_s)

    def _park(self, client: Client, request: Claim | Fetch) -> None:
        if isinstance(request, Claim) and request.id in client.parked:
            return
        self._unpark(client, request.id)
        if len(client.parked) >= limits.MAX_PENDING:
            raise Refusal(Reason.OVERLOADED, f"the limit of {limits.MAX_PENDING} requests without an offer is reached")
        if self.parked_bytes + _weight(request) > limits.MAX_PARKED_BYTES:
            raise Refusal(Reason.OVERLOADED, f"requests without an offer fill their {limits.MAX_PARKED_BYTES} bytes")
        self.parked.setdefault(request.id, {})[client] = request
        client.parked.add(request.id)
        self.parked_bytes += _weight(request)

    def _unpark(self, client: Client, transfer_id: str) -> None:
        if transfer_id in client.parked:
            client.parked.remove(transfer_id)
            self.parked_bytes -= _weight(self.parked[transfer_id].pop(client))
            if not self.parked[transfer_id]:
                del self.parked[transfer_id]


def _weight(request: Claim | Fetch) -> int:
    """Roughly the memory that a parked request holds."""
    if isinstance(request, Claim):
        return 256 + len(request.id)
    return 256 + len(request.id) + len(request.key) + sum(128 + len(span.lanes) for span in request.spans)

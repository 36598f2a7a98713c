"""Shares each service's past tables, so that second chance works on a balancer that never had them.

Each table has a key of its own, which its lease removes when the history ends. The fleet's history
is the union of its balancers', so there is nothing to agree on.
"""

import asyncio
import json
import logging
import math
import random
from collections.abc import Callable, Collection, Iterator

import xxhash

from lbctl import clock
from lbctl.fleet import etcd, keys
from lbctl.fleet.failures import EtcdError
from lbctl.fleet.session import Session
from lbctl.placement.history import Epoch, History

VERSION = 1
# Balancers hear of one change at slightly different times, which is no news to the others.
_SAME_END_SECONDS = 10
_SAME_END_SHARE = 0.1  # of a short history
_STAGGER_SECONDS = 0.02  # for each balancer, so that most find a table already written
_RETRY_SECONDS = 1

Own = dict[str, tuple[History, float]]  # by service: its history, and how long that lasts

log = logging.getLogger("lbctl")


class SharedHistory:
    def __init__(
        self, session: Session, own: Callable[[], Own], on_news: Callable[[Collection[str]], None]
    ) -> None:
        self._session, self._own, self._on_news = session, own, on_news
        self._epochs: dict[str, dict[str, tuple[str, Epoch]]] = {}  # by service, then by key
        self.stale = asyncio.Event()  # set it when one of this balancer's histories changes
        session.mirror.listeners.append(self._hear)

    def of(self, service: str, basis: str) -> Iterator[Epoch]:
        return (epoch for its, epoch in self._epochs.get(service, {}).values() if its == basis)

    async def run(self) -> None:
        session = self._session
        while await self.stale.wait():
            await asyncio.sleep(random.uniform(0, _STAGGER_SECONDS * len(session.roster.nodes)))
            self.stale.clear()
            try:
                if session.mirror.synced:  # its coming back is news too
                    await self._publish()
            except EtcdError:
                await asyncio.sleep(_RETRY_SECONDS)
                self.stale.set()

    async def _publish(self) -> None:
        due: dict[int, list[tuple[str, bytes]]] = {}  # by lifetime, since each needs a lease
        for service, (history, keep) in self._own().items():
            known = {epoch.recipe: epoch.ended for epoch in self.of(service, history.basis)}
            slack = min(_SAME_END_SECONDS, keep * _SAME_END_SHARE)
            for epoch in history.past:
                left = epoch.ended + keep - clock.now()
                if left > slack and epoch.ended > known.get(epoch.recipe, -math.inf) + slack:
                    lifetime = _SAME_END_SECONDS * math.ceil(1 + left / _SAME_END_SECONDS)
                    due.setdefault(lifetime, []).append(_record(service, history.basis, epoch))
        for lifetime, records in due.items():
            lease = await self._session.etcd.grant(lifetime)
            for batch in etcd.batches(etcd.put(key, value, lease) for key, value in records):
                await self._session.etcd.transact(batch)

    def _hear(self, changed: Collection[str]) -> None:
        services = set()
        for key in (key for key in changed if key.startswith(keys.PAST)):
            services.add(service := key.removeprefix(keys.PAST).partition("/")[0])
            epochs = self._epochs.setdefault(service, {})
            epochs.pop(key, None)
            if (entry := self._session.mirror.entries.get(key)) and (
                found := _read(key, entry.value)
            ):
                epochs[key] = found
            elif not epochs:
                del self._epochs[service]
        if services:
            self._on_news(services)
        if services or not changed:
            self.stale.set()


def _record(service: str, basis: str, epoch: Epoch) -> tuple[str, bytes]:
    digest = xxhash.xxh64_hexdigest(basis.encode() + epoch.recipe.content)
    value = {"version": VERSION, "basis": basis, **epoch.to_json()}
    value["ended"] = epoch.ended + clock.step()
    return f"{keys.PAST}{service}/{digest}", json.dumps(value, separators=(",", ":")).encode()


def _read(key: str, value: bytes) -> tuple[str, Epoch] | None:
    try:
        stored = json.loads(value)
        if stored["version"] != VERSION:
            raise ValueError(f"it has version {stored['version']!r}")
        epoch = Epoch.from_json(stored)
        ended = min(epoch.ended - clock.step(), clock.now())
        return str(stored["basis"]), epoch._replace(ended=ended)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        log.warning("%.200r is passed over: %.200s", key, error, extra={"kind": "fleet"})
        return None

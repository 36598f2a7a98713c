"""A copy in memory of the keys under a prefix, kept by listing them and then watching."""

import asyncio
import contextlib
import random
from collections.abc import Callable, Collection

from lbctl.fleet.etcd import Entries, Entry, Etcd, Events, require_bounded
from lbctl.fleet.failures import EtcdError, Unavailable
from lbctl.waiting import at_most

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_LAG_SECONDS = 3
_PORTION_BYTES = 1 << 18
_MEASURE_EVERY_BYTES = 16 << 20


class Mirror:
    """Whatever breaks the watch, the keys are listed afresh. So a compaction, or an etcd that
    was restored or replaced, needs no care of its own. Meanwhile the copy stays as it was."""

    def __init__(self, etcd: Etcd, prefix: str) -> None:
        self._etcd, self.prefix = etcd, prefix
        self.entries: Entries = {}  # by whole key
        self.revision = 0
        self.synced = False
        self.problem: str | None = None
        self._listeners: list[Callable[[Collection[str]], None]] = []
        self._unmeasured = 0  # bytes taken in since the whole was last held to its limit
        self._news = asyncio.Event()
        self._following: asyncio.Task[None] | None = None

    def subscribe(self, listener: Callable[[Collection[str]], None]) -> None:
        """It is given the keys that have changed."""
        self._listeners.append(listener)

    async def run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            self._following = asyncio.create_task(self._follow())
            try:
                await asyncio.wait([self._following])
            finally:
                self._following.cancel()
            pause = _FIRST_PAUSE if self.synced else min(2 * pause, _LONGEST_PAUSE)
            self.synced = False
            try:
                self._following.result()
            except EtcdError as error:
                self.problem = str(error)
            except asyncio.CancelledError:
                self.problem = "the watch on etcd fell behind"
            self._tell(())
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Whether the condition came true in time. It is tried at every change."""
        async with at_most(seconds):
            while not condition():
                await self._news.wait()
        return bool(condition())

    async def reach(self, revision: int) -> None:
        """Waits for a write under the prefix to show. If it does not, the watch is replaced."""
        await self.until(lambda: self.revision >= revision or not self.synced, _LAG_SECONDS)
        if self.revision < revision:
            if self.synced and self._following:
                self._following.cancel()
            raise Unavailable(self.problem or "the watch on etcd fell behind")

    async def _follow(self) -> None:
        listed, revision = await self._etcd.scan(self.prefix)
        events: Events = dict.fromkeys(self.entries.keys() - listed.keys())
        events.update((k, entry) for k, entry in listed.items() if self.entries.get(k) != entry)
        async with contextlib.aclosing(self._etcd.watch(self.prefix, revision)) as changes:
            async for more, revision in changes:
                *earlier, last = _portions(events | more)
                for portion in earlier:
                    self._absorb(portion)
                    await asyncio.sleep(0)
                self.revision, self.synced, self.problem, events = revision, True, None, {}
                self._absorb(last)
                if self._unmeasured > _MEASURE_EVERY_BYTES:
                    self._unmeasured = 0
                    require_bounded(self.entries)

    def _absorb(self, events: Events) -> None:
        for key, entry in events.items():
            if entry:
                self.entries[key] = entry
                self._unmeasured += _cost(key, entry)
            else:
                self.entries.pop(key, None)
        self._tell(events.keys())

    def _tell(self, keys: Collection[str]) -> None:
        for listener in self._listeners:
            listener(keys)
        self._news.set()
        self._news = asyncio.Event()


def _portions(events: Events) -> list[Events]:
    """At least one. Listeners parse what they are told, and probes need turns in between."""
    portions: list[Events] = [{}]
    size = 0
    for key, entry in events.items():
        if size > _PORTION_BYTES:
            portions.append({})
            size = 0
        portions[-1][key] = entry
        size += _cost(key, entry)
    return portions


def _cost(key: str, entry: Entry | None) -> int:
    return 200 + len(key) + (len(entry.value) if entry else 0)

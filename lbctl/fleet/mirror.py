"""A copy in memory of the keys under a prefix, kept by listing them and then watching."""

import asyncio
import contextlib
import random
from collections.abc import Callable, Collection

from lbctl.fleet.etcd import Entries, Etcd, Events
from lbctl.fleet.failures import EtcdError, Unavailable

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_LAG_SECONDS = 3


class Mirror:
    """Whatever breaks the watch, the keys are listed afresh. So a compaction, or an etcd that
    was restored or replaced, needs no care of its own. Meanwhile the copy stays as it was."""

    def __init__(self, etcd: Etcd, prefix: str) -> None:
        self._etcd, self.prefix = etcd, prefix
        self.entries: Entries = {}  # by whole key
        self.revision = 0
        self.synced = False
        self.trouble: str | None = None
        self.listeners: list[Callable[[Collection[str]], None]] = []  # given the changed keys
        self._news = asyncio.Event()
        self._following: asyncio.Task[None] | None = None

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
                self.trouble = str(error)
            except asyncio.CancelledError:
                self.trouble = "the watch on etcd fell behind"
            self._tell(())
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Whether the condition came true in time. It is tried at every change."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._news.wait()
        return bool(condition())

    async def reach(self, revision: int) -> None:
        """Waits for a write under the prefix to show. If it does not, the watch is replaced."""
        await self.until(lambda: self.revision >= revision or not self.synced, _LAG_SECONDS)
        if self.revision < revision:
            if self.synced and self._following:
                self._following.cancel()
            raise Unavailable(self.trouble or "the watch on etcd fell behind")

    async def _follow(self) -> None:
        listed, revision = await self._etcd.scan(self.prefix)
        events: Events = dict.fromkeys(self.entries.keys() - listed.keys())
        events.update((k, entry) for k, entry in listed.items() if self.entries.get(k) != entry)
        async with contextlib.aclosing(self._etcd.watch(self.prefix, revision)) as changes:
            async for more, self.revision in changes:
                self.synced, self.trouble = True, None
                self._absorb(events | more)
                events = {}

    def _absorb(self, events: Events) -> None:
        for key, entry in events.items():
            if entry:
                self.entries[key] = entry
            else:
                self.entries.pop(key, None)
        self._tell(events.keys())

    def _tell(self, keys: Collection[str]) -> None:
        for listener in self.listeners:
            listener(keys)
        self._news.set()
        self._news = asyncio.Event()

"""Holds probes back, so that however many are due, the daemon has time and descriptors left."""

import asyncio
import resource
from collections import deque

_STARTS_A_TURN = 16  # of the event loop
_OTHER_DESCRIPTORS = 64  # for maps, netlink, etcd and files; of the rest, probes may have half


class Pacer:
    """An asynchronous context manager, held for the length of a probe. First come, first served."""

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._in_flight = 0
        self._is_scheduled = False

    async def __aenter__(self) -> None:
        self._waiting.append(admitted := asyncio.get_running_loop().create_future())
        self._schedule()
        try:
            await admitted
        except asyncio.CancelledError:
            if not admitted.cancelled():
                await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._in_flight -= 1
        self._schedule()

    def _schedule(self) -> None:
        if self._waiting and not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._admit)

    def _admit(self) -> None:
        self._is_scheduled = False
        most = max(2, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OTHER_DESCRIPTORS) // 2)
        goal = min(most, self._in_flight + _STARTS_A_TURN)
        while self._waiting and self._in_flight < goal:
            if not (admitted := self._waiting.popleft()).cancelled():
                self._in_flight += 1
                admitted.set_result(None)
        if self._in_flight < most:
            self._schedule()

"""Measures how long the event loop has been held up, so that no backend is blamed for it."""

import asyncio

_BEAT = 0.02
_JITTER = 0.005


class StallMeter:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._total = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def run(self, wanted: bool) -> None:
        if wanted and not self._timer:
            self._beat()
        elif self._timer and not wanted:
            self._timer.cancel()
            self._timer = None

    def total(self) -> float:
        """Seconds lost so far, the stall that has just ended included."""
        late = self._loop.time() - self._timer.when() if self._timer else 0
        return self._total + (late if late > _JITTER else 0)

    def _beat(self) -> None:
        self._total = self.total()
        self._timer = self._loop.call_later(_BEAT, self._beat)

"""Tells from the counters that a connection table has had no room of late."""

import math
from collections.abc import Mapping
from typing import NamedTuple

_LASTS_SECONDS = 120


class Crowding(NamedTuple):
    turned_away: int  # flows that were not remembered, or were forgotten for others
    since: float = -math.inf  # when that last rose

    @classmethod
    def of(cls, events: Mapping[str, int]) -> "Crowding":
        return cls(events["flow_table_full"] + events["flow_evicted"])

    def after(self, events: Mapping[str, int], now: float) -> "Crowding":
        count = self.of(events).turned_away
        return self if count == self.turned_away else Crowding(count, now)

    def warning(self, events: Mapping[str, int], now: float) -> str | None:
        if now - self.after(events, now).since > _LASTS_SECONDS:
            return None
        return (
            "the connection table is full, so a change of backends may break flows; "
            "raise flows.capacity, or in a flood set new_flow_limit"
        )

"""A service's ports: single ones, ranges, and "any"."""

import re
from dataclasses import dataclass

LAST_PORT = 65535


@dataclass(frozen=True)
class PortRange:
    first: int
    last: int

    def __str__(self) -> str:
        return "any" if self == ANY else f"{self.first}-{self.last}"


ANY = PortRange(1, LAST_PORT)


def parse_ports(value: object) -> int | PortRange:
    """A range of one port is that port."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if (text := str(value).strip().lower()) == "any":
        return ANY
    if found := re.fullmatch(r"([0-9]{1,20})(?:\s*-\s*([0-9]{1,20}))?", text):
        first, last = int(found[1]), int(found[2] or found[1])
        if 1 <= first <= last <= LAST_PORT:
            return first if first == last else PortRange(first, last)
    raise ValueError(
        f'use a whole number from 1 to {LAST_PORT}, a rising range such as "8000-8100", or "any"'
    )


def ends_of(ports: int | PortRange) -> tuple[int, int]:
    return (ports, ports) if isinstance(ports, int) else (ports.first, ports.last)

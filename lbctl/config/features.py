"""A service's tables for QUIC and steering, and what its lists of clients compile to."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import AfterValidator, PlainValidator

from lbctl.config.prefixes import MAX_PREFIXES, Prefixes, PrefixList
from lbctl.config.values import Flag, OneOrMany, Section, integer
from lbctl.placement.plan import ByFamily
from lbctl.placement.spans import BITS, Spans

ALLOWED, DENIED, UNLISTED = range(3)  # see `enum access`
MAX_SERVER_ID_BYTES = 15
_UNROUTABLE_CONFIG = 7


def _server_id(value: object) -> int:
    if isinstance(value, str) and re.fullmatch(
        r"\s*(0[xX][0-9a-fA-F]{1,30}|[0-9]{1,37})\s*", value
    ):
        value = int(value, 16 if "x" in value.lower() else 10)
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise ValueError('use a whole number, or hexadecimal such as "0x01ab"')
    return value


def _some(prefixes: Prefixes) -> Prefixes:
    if not prefixes:
        raise ValueError("list at least one")
    return prefixes


ServerId = Annotated[int | None, PlainValidator(_server_id)]


class Quic(Section):
    server_id_length: Annotated[int, integer(1, MAX_SERVER_ID_BYTES)]
    config_id: OneOrMany[Annotated[int, integer(0, _UNROUTABLE_CONFIG - 1)]] = ()

    @property
    def configs(self) -> frozenset[int]:
        return frozenset(self.config_id or range(_UNROUTABLE_CONFIG))


class Steer(Section):
    clients: Annotated[PrefixList, AfterValidator(_some)]
    backends: Annotated[PrefixList, AfterValidator(_some)]
    exclusive: Flag = False


def clashes(what: str, lists: Sequence[Prefixes]) -> Iterator[str]:
    """Lists that are searched as one."""
    for version, most in MAX_PREFIXES.items():
        if (count := sum(len(each.of(version)) for each in lists)) > most:
            yield f"{what} have {count} IPv{version} prefixes, and the limit is {most}; merge some"
    for index, one in enumerate(lists):
        for shared in filter(None, (one & other for other in lists[:index])):
            yield f"{next(iter(shared))} is in two of {what}; keep it in one"


def compile_lists(lists: Sequence[tuple[Prefixes, int]], outside: int) -> ByFamily:
    """The longest prefix gives a client its value."""
    ipv4, ipv6 = (
        Spans.of(
            (each for prefixes, value in lists for each in prefixes.intervals(version, value)),
            BITS[version],
            outside,
        )
        for version in (4, 6)
    )
    return ipv4, ipv6

"""The `[bgp]` table. Every value is parsed to numbers or addresses before ExaBGP sees it."""

import re
from ipaddress import IPv4Address
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from lbctl.addresses import Address, parse_address
from lbctl.config.values import (
    AbsolutePath,
    HostAddress,
    OneOrMany,
    Port,
    Section,
    duration,
    from_text,
    integer,
    matching,
    require_distinct,
)

MAX_PEERS = 64
MAX_COMMUNITIES = 64
PASSWORD_PATTERN = r"[ -~]{1,80}"
PASSWORD_REMEDY = "use 1 to 80 printable ASCII characters"
WELL_KNOWN_COMMUNITIES = {
    "graceful-shutdown": (65535, 0),
    "blackhole": (65535, 666),
    "no-export": (65535, 65281),
    "no-advertise": (65535, 65282),
}

AsNumber = Annotated[int, integer(1, 2**32 - 2)]
PeerAddress = Annotated[Address, from_text(parse_address)]


def _numbers(value: object, count: int, bits: int, example: str) -> tuple[int, ...]:
    text = value.strip() if isinstance(value, str) else ""
    if re.fullmatch(":".join(["[0-9]{1,10}"] * count), text):
        numbers = tuple(int(part) for part in text.split(":"))
        if max(numbers) < 1 << bits:
            return numbers
    raise ValueError(f'write {count} numbers below {1 << bits}, such as "{example}"')


def _community(value: object) -> tuple[int, ...]:
    return WELL_KNOWN_COMMUNITIES.get(str(value).lower()) or _numbers(value, 2, 16, "65000:10")


def _large_community(value: object) -> tuple[int, ...]:
    return _numbers(value, 3, 32, "65000:1:2")


def _few(communities: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    if len(communities) > MAX_COMMUNITIES:
        raise ValueError(f"list at most {MAX_COMMUNITIES}")
    return communities


def _router_id(text: str) -> IPv4Address:
    address = parse_address(text)
    if not isinstance(address, IPv4Address) or address.is_unspecified:
        raise ValueError('write it as an IPv4 address, such as "192.0.2.10"')
    return address


class Peer(Section):
    address: PeerAddress
    remote_as: AsNumber
    local_address: PeerAddress | None = None
    port: Port = 179
    password: Annotated[str | None, matching(PASSWORD_PATTERN, PASSWORD_REMEDY)] = Field(
        default=None, repr=False
    )
    password_file: AbsolutePath | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.password and self.password_file:
            raise ValueError("give password or password_file, not both")
        if self.address.is_multicast or self.address.is_unspecified:
            raise ValueError("address must be the router's own unicast address")
        if self.address.version == 6 and self.address.is_link_local:
            raise ValueError("address is link-local; use a global or unique local address")
        if self.local_address and self.local_address.version != self.address.version:
            raise ValueError("local_address must be of the same family as address")
        return self


def _distinct_peers(peers: tuple[Peer, ...]) -> tuple[Peer, ...]:
    if not 1 <= len(peers) <= MAX_PEERS:
        raise ValueError(f"list from 1 to {MAX_PEERS} peers, each as [[bgp.peer]]")
    require_distinct(peer.address for peer in peers)
    return peers


class Bgp(Section):
    local_as: AsNumber
    peer: Annotated[OneOrMany[Peer], AfterValidator(_distinct_peers)]
    router_id: Annotated[IPv4Address | None, from_text(_router_id)] = None
    next_hop: OneOrMany[HostAddress] = ()
    hold_time: Annotated[float, duration("3s", "1h")] = 9.0
    graceful_restart: Annotated[float, duration("0s", "1h")] = 0.0
    linger: Annotated[float, duration("2s", "1h")] = 10.0  # heartbeats are 1s apart
    converge: Annotated[float, duration("0s", "1m")] = 1.0
    communities: Annotated[
        OneOrMany[Annotated[tuple[int, ...], PlainValidator(_community)]], AfterValidator(_few)
    ] = ()
    large_communities: Annotated[
        OneOrMany[Annotated[tuple[int, ...], PlainValidator(_large_community)]],
        AfterValidator(_few),
    ] = ()
    med: Annotated[int | None, integer(0, 2**32 - 1)] = None
    prepend: Annotated[int, integer(0, 16)] = 0

    @model_validator(mode="after")
    def _one_next_hop_a_family(self) -> Self:
        if len({address.version for address in self.next_hop}) < len(self.next_hop):
            raise ValueError("next_hop takes one IPv4 and one IPv6 address at most")
        return self

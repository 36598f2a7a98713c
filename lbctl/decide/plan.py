"""The desired state of a service: all that the data path is told about it."""

from dataclasses import dataclass
from typing import NamedTuple

from lbctl.addresses import Address, Protocol


class Frontend(NamedTuple):
    vip: Address
    protocol: Protocol
    port: int


class MemberPlan(NamedTuple):
    address: Address
    weight: int  # in the table; only the ratios matter
    keeps_flows: bool


@dataclass(frozen=True)
class ServicePlan:
    protocol: Protocol
    frontends: tuple[Frontend, ...]
    members: tuple[MemberPlan, ...]
    hash_seed: int
    table_size: int

    def weights(self) -> dict[Address, int]:
        return {member.address: member.weight for member in self.members if member.weight}

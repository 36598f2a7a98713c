"""The rules that span services."""

from collections.abc import Iterator, Mapping
from itertools import islice

from lbctl.addresses import Prefix
from lbctl.config.problems import MAX_SHOWN, problem
from lbctl.config.service import MAX_FRONTENDS, Service
from lbctl.placement import matching
from lbctl.placement.matching import Frontend
from lbctl.placement.spans import BITS, Spans, interval

MAX_MEMBERS = 131_000
MAX_RANGES = 4096


def conflicts(services: Mapping[str, Service]) -> Iterator[str]:
    if (members := sum(len(service.backends) for service in services.values())) > MAX_MEMBERS:
        yield f"service: {members} backends are listed in all, and the limit is {MAX_MEMBERS}"
    pairs = sum(len(service.vip) * len(service.port) for service in services.values())
    if pairs > MAX_FRONTENDS:
        yield f"service: there are {pairs} pairs of VIP and port, and the limit is {MAX_FRONTENDS}"
        return
    owners: dict[Frontend, str] = {}
    for name, service in services.items():
        for frontend in service.frontends:
            if (owner := owners.setdefault(frontend, name)) != name:
                remedy = f"{frontend} belongs to service {owner} too; give it to one of them"
                yield problem(["service", name, "vip"], str(frontend.vip), remedy)
    yield from _overlaps(owners)
    yield from _vips_as_backends(services)


def _overlaps(owners: Mapping[Frontend, str]) -> Iterator[str]:
    if (count := sum(not frontend.exact for frontend in owners)) > MAX_RANGES:
        yield (
            f"service: {count} pairs of VIP and port have a prefix or a range, "
            f"and the limit is {MAX_RANGES}"
        )
    elif count:
        for one, other, shared in islice(matching.ambiguities(owners), MAX_SHOWN):
            way_out = f", or give {shared} to a service" if one.host_bits != other.host_bits else ""
            yield (
                f"service.{owners[one]}: {one} overlaps {other} of service {owners[other]}, and "
                f"neither is the more specific; keep them apart, or one within the other{way_out}"
            )


def _vips_as_backends(services: Mapping[str, Service]) -> Iterator[str]:
    vips = {vip for service in services.values() for vip in service.vip}
    if prefixes := [vip for vip in vips if isinstance(vip, Prefix)]:
        covered = {
            version: Spans.of((interval(p, 1) for p in prefixes if p.version == version), bits)
            for version, bits in BITS.items()
        }
        backends = frozenset().union(*(service.addresses for service in services.values()))
        vips |= {address for address in backends if covered[address.version][int(address)]}
    for name, service in services.items():
        for address in service.addresses & vips:
            remedy = "this is a VIP; give the backend's own address"
            yield problem(["service", name, "backends"], str(address), remedy)

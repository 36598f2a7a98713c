"""The rules that span services."""

from collections.abc import Iterator, Mapping

from lbctl.addresses import format_endpoint
from lbctl.config.problems import problem
from lbctl.config.service import MAX_FRONTENDS, Service
from lbctl.decide.plan import Frontend

MAX_MEMBERS = 131_000


def conflicts(services: Mapping[str, Service]) -> Iterator[str]:
    if (members := sum(len(service.backends) for service in services.values())) > MAX_MEMBERS:
        yield f"service: {members} backends are listed in all, and the limit is {MAX_MEMBERS}"
    pairs = sum(len(service.vip) * len(service.port) for service in services.values())
    if pairs > MAX_FRONTENDS:
        yield f"service: there are {pairs} pairs of VIP and port, and the limit is {MAX_FRONTENDS}"
        return
    vips = {vip for service in services.values() for vip in service.vip}
    owners: dict[Frontend, str] = {}
    for name, service in services.items():
        for frontend in service.frontends:
            if (owner := owners.setdefault(frontend, name)) != name:
                endpoint = format_endpoint(frontend.vip, frontend.port)
                remedy = (
                    f"{frontend.protocol} {endpoint} belongs to service {owner} too; "
                    "give it to one of them"
                )
                yield problem(["service", name, "vip"], str(frontend.vip), remedy)
        for address in service.addresses & vips:
            remedy = "this is a VIP; give the backend's own address"
            yield problem(["service", name, "backends"], str(address), remedy)

"""Backends from DNS: the A and AAAA records of one name."""

import asyncio
import random
from collections.abc import Set

import dns.asyncresolver
import dns.exception
import dns.nameserver
import dns.resolver

from lbctl.addresses import Address, parse_address
from lbctl.config.discovery import DnsSource
from lbctl.discovery.found import Answer, Hear
from lbctl.health.target import printable

_RECORDS = {4: "A", 6: "AAAA"}
_SECONDS_A_SERVER, _SECONDS_IN_ALL = 1.5, 5
_PAYLOAD = 1232  # fits any IPv6 path; a longer answer comes by TCP


async def poll(source: DnsSource, known: Set[Address], hear: Hear) -> None:
    """A family whose query fails keeps its addresses, and does not hold the other back."""
    last = {v: {address for address in known if address.version == v} for v in source.versions}
    while True:
        results = await asyncio.gather(*(_ask(source, version) for version in last))
        troubles = [result for result in results if isinstance(result, str)]
        fresh = {v: r for v, r in zip(last, results, strict=True) if not isinstance(r, str)}
        addresses: dict[Address, bool] = {}
        if any(fresh.values()):
            last |= fresh
            addresses = {address: False for family in last.values() for address in family}
        hear(Answer(addresses, next(iter(troubles), None)))
        await asyncio.sleep(source.interval * random.uniform(0.9, 1))


async def _ask(source: DnsSource, version: int) -> set[Address] | str:
    """The addresses, or why there is no answer."""
    record = _RECORDS[version]
    try:
        answer = await _resolver(source).resolve(
            source.dns, record, search=False, raise_on_no_answer=False
        )
    except dns.resolver.NXDOMAIN:
        return "there is no such name"
    except dns.resolver.NoResolverConfiguration:
        return "/etc/resolv.conf names no server; set discover.resolver"
    except dns.exception.Timeout:
        return f"the {record} query timed out"
    except dns.resolver.NoNameservers as error:
        causes = {printable(str(failure[3])) for failure in error.kwargs["errors"]}
        return f"the {record} query failed: {', '.join(sorted(causes))}"
    except (dns.exception.DNSException, OSError) as error:
        return f"the {record} query failed: {printable(str(error))}"
    return {parse_address(each.to_text()) for each in answer.rrset or ()}


def _resolver(source: DnsSource) -> dns.asyncresolver.Resolver:
    """Made for each query, so that a change to resolv.conf is followed."""
    resolver = dns.asyncresolver.Resolver(configure=not source.resolver)
    if source.resolver:
        resolver.nameservers = [
            dns.nameserver.Do53Nameserver(str(address), port) for address, port in source.resolver
        ]
    resolver.timeout, resolver.lifetime = _SECONDS_A_SERVER, _SECONDS_IN_ALL
    resolver.use_edns(0, 0, _PAYLOAD)
    return resolver

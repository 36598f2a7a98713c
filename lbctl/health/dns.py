"""The DNS check."""

import asyncio
import socket

import dns.exception
import dns.message
import dns.rcode
import dns.rdata

from lbctl.config.check import DnsCheck
from lbctl.health.target import MAX_ANSWER_BYTES, Target, Unhealthy
from lbctl.printable import printable

# dnspython otherwise opens a module when it first meets a record type, perhaps with no
# descriptors to spare.
dns.rdata.load_all_types()  # type: ignore[no-untyped-call]


async def probe_dns(check: DnsCheck, target: Target) -> str:
    query = dns.message.make_query(check.name, check.record)
    over_tcp = target.protocol == "tcp" if check.tcp is None else check.tcp
    wire = await (_ask_tcp if over_tcp else _ask_udp)(target, query.to_wire())
    try:
        answer = dns.message.from_wire(wire)
    except dns.exception.DNSException as error:
        raise Unhealthy(f"not a DNS answer: {printable(str(error))}") from None
    if not query.is_response(answer):
        raise Unhealthy("the DNS answer is to another question")
    if answer.rcode() != dns.rcode.NOERROR:
        raise Unhealthy(f"DNS {dns.rcode.to_text(answer.rcode())}")
    records = [record.to_text().strip('"') for found in answer.answer for record in found]
    if check.expect and _bare(check.expect) not in map(_bare, records):
        raise Unhealthy(f'the DNS answer lacks "{printable(check.expect, 40)}"')
    return "DNS NOERROR"


def _bare(record: str) -> str:
    return record.lower().removesuffix(".")


async def _ask_udp(target: Target, query: bytes) -> bytes:
    loop = asyncio.get_running_loop()
    with await target.connect(socket.SOCK_DGRAM) as connection:
        await loop.sock_sendall(connection, query)
        return await loop.sock_recv(connection, MAX_ANSWER_BYTES)


async def _ask_tcp(target: Target, query: bytes) -> bytes:
    async with target.stream() as (reader, writer):
        writer.write(len(query).to_bytes(2) + query)
        return await reader.readexactly(int.from_bytes(await reader.readexactly(2)))

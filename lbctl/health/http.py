"""The HTTP and HTTPS check."""

import asyncio
from collections.abc import AsyncIterator

import h11

from lbctl import __version__
from lbctl.config.check import HttpCheck, HttpsCheck
from lbctl.health.target import MAX_ANSWER_BYTES, Target, Unhealthy
from lbctl.printable import printable


async def probe_http(check: HttpCheck, target: Target) -> str:
    tls = check if isinstance(check, HttpsCheck) else None
    host = check.host or (tls and tls.sni) or target.authority
    headers = [("Host", host), ("User-Agent", f"lbctl/{__version__}"), ("Connection", "close")]
    connection = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_ANSWER_BYTES)
    async with target.stream((tls and tls.sni) or host) as (reader, writer):
        request = h11.Request(method="GET", target=check.path, headers=headers)
        writer.write(connection.send(request) + (connection.send(h11.EndOfMessage()) or b""))
        try:
            return await _judge(check, _events(connection, reader))
        except h11.RemoteProtocolError as error:
            raise Unhealthy(f"not an HTTP answer: {printable(str(error))}") from None


async def _judge(check: HttpCheck, events: AsyncIterator[object]) -> str:
    status, body, wanted = 0, bytearray(), check.body.encode()
    async for event in events:
        if isinstance(event, h11.Response):
            status = event.status_code
            if not any(low <= status <= high for low, high in check.status):
                raise Unhealthy(f"HTTP {status}")
        elif isinstance(event, h11.Data):
            body += event.data
        if status and wanted in body:
            return f"HTTP {status}"
    if not status:
        raise Unhealthy("the answer has no final HTTP status")
    raise Unhealthy(f'HTTP {status}, but the body lacks "{printable(wanted, 40)}"')


async def _events(
    connection: h11.Connection, reader: asyncio.StreamReader
) -> AsyncIterator[object]:
    """Ends with the message, or after MAX_ANSWER_BYTES of it."""
    budget = MAX_ANSWER_BYTES
    while not isinstance(event := connection.next_event(), h11.EndOfMessage | h11.ConnectionClosed):
        if event is not h11.NEED_DATA:
            yield event
        elif budget:
            data = await reader.read(budget)
            budget -= len(data)
            connection.receive_data(data)
        else:
            return

"""The gRPC health check (grpc.health.v1).

Its two messages have one field each, so they are written out here and need no protobuf runtime.
"""

import h2.connection
import h2.events
import h2.exceptions

from lbctl.config.check import GrpcCheck
from lbctl.health.target import MAX_ANSWER_BYTES, Target, Unhealthy
from lbctl.printable import printable

_SERVING_STATUS = {0: "UNKNOWN", 1: "SERVING", 2: "NOT_SERVING", 3: "SERVICE_UNKNOWN"}
_CALL_STATUS = {b"5": "the service is not known", b"12": "the server has no health service"}
_NAME_FIELD, _STATUS_FIELD = b"\x0a", b"\x08"
_PREFIX_BYTES = 5


async def probe_grpc(check: GrpcCheck, target: Target) -> str:
    connection = _start_call(check, target)
    headers: dict[bytes, bytes] = {}
    body, budget = b"", MAX_ANSWER_BYTES
    async with target.stream(check.sni) as (reader, writer):
        while b"grpc-status" not in headers:
            writer.write(connection.data_to_send())
            if not (data := await reader.read(budget)):
                raise Unhealthy("the answer has no gRPC status")
            budget -= len(data)
            try:
                events = connection.receive_data(data)
            except h2.exceptions.H2Error as error:
                raise Unhealthy(f"not an HTTP/2 answer: {printable(str(error))}") from None
            for event in events:
                if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                    headers.update(event.headers or ())
                elif isinstance(event, h2.events.DataReceived):
                    body += event.data or b""
    return _judge(headers[b"grpc-status"], body[_PREFIX_BYTES:])


def _start_call(check: GrpcCheck, target: Target) -> h2.connection.H2Connection:
    name = check.service.encode()
    length = [len(name)] if len(name) < 0x80 else [len(name) & 0x7F | 0x80, len(name) >> 7]
    request = _NAME_FIELD + bytes(length) + name
    headers = {
        ":method": "POST",
        ":scheme": "https" if check.tls else "http",
        ":path": "/grpc.health.v1.Health/Check",
        ":authority": check.sni or target.authority,
        "content-type": "application/grpc",
        "te": "trailers",
    }
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    connection.send_headers(1, list(headers.items()))
    connection.send_data(1, len(request).to_bytes(_PREFIX_BYTES) + request, end_stream=True)
    return connection


def _judge(call_status: bytes, message: bytes) -> str:
    if call_status != b"0":
        meaning = _CALL_STATUS.get(call_status, f"status {printable(call_status, 8)}")
        raise Unhealthy(f"gRPC: {meaning}")
    code = message[1] if len(message) > 1 and message.startswith(_STATUS_FIELD) else 0
    if (status := _SERVING_STATUS.get(code, str(code))) != "SERVING":
        raise Unhealthy(f"gRPC {status}")
    return "gRPC SERVING"

"""Why a session ended, in words. Codes are from RFC 4271, 4486, 5492, 8538, 9384 and 9687."""

import re

_CODES = {
    1: "bad message header",
    2: "bad OPEN message",
    3: "bad UPDATE message",
    4: "hold timer expired",
    5: "unexpected message",
    6: "cease",
    7: "bad ROUTE-REFRESH message",
    8: "send hold timer expired",
}
_SUBCODES = {
    (1, 1): "no OPEN came, or the stream is out of step",
    (2, 1): "unsupported BGP version",
    (2, 3): "bad router ID; check bgp.router_id",
    (2, 4): "unsupported optional parameter",
    (2, 6): "unacceptable hold time; check bgp.hold_time",
    (2, 7): "unsupported capability",
    (3, 1): "malformed attribute list",
    (3, 3): "missing attribute",
    (3, 8): "invalid next hop; check bgp.next_hop",
    (3, 11): "malformed AS path",
    (6, 1): "too many prefixes; raise the router's limit",
    (6, 2): "administrative shutdown",
    (6, 3): "peer removed from the configuration",
    (6, 4): "administrative reset",
    (6, 5): "connection rejected",
    (6, 6): "configuration changed",
    (6, 7): "connection collision",
    (6, 8): "out of resources",
    (6, 9): "hard reset",
    (6, 10): "BFD is down",
}
_WRONG_AS = (2, 2)
_OURS = ("graceful restarted negotiated", "stop, message", "notification sent (6,3)")


def explain(reason: str) -> str:
    """Turns ExaBGP's reason for a session's end into one that an operator can act on."""
    if reason.startswith(_OURS):
        return "lbctl reset the session to apply new settings"
    if not (match := re.match(r"notification (sent|received) \((\d+),(\d+)\)", reason)):
        return "the connection was lost" if reason == "closing connection" else reason
    sent, code, subcode = match[1] == "sent", int(match[2]), int(match[3])
    meaning = _SUBCODES.get((code, subcode)) or _CODES.get(code, "unknown error")
    if (code, subcode) == _WRONG_AS:
        meaning = f"wrong AS number; check {'bgp.peer.remote_as' if sent else 'bgp.local_as'}"
    return f"{'lbctl' if sent else 'the peer'} sent NOTIFICATION {code}/{subcode}: {meaning}"

"""What the balancer must decide for any frame, as plainly as it can be said.

The site is fixed: both VIPs have TCP and UDP port 80, and the MTU toward the backend is 1500.
"""

from types import SimpleNamespace

from tests.packets.frames import VIP, packed

ROOM = 1480
EXTENSIONS = (0, 43, 44, 51, 60)


class Verdict(Exception):
    pass


def require(condition, verdict="drop_malformed"):
    if not condition:
        raise Verdict(verdict)


def number(data, at, size=2):
    return int.from_bytes(data[at : at + size])


def find_ip(frame):
    """The family and offset of the IP header, or None."""
    for start in (14, 18, 22):
        kind = number(frame, start - 2) if len(frame) >= start else None
        if kind not in (0x8100, 0x88A8):
            return {0x0800: (4, start), 0x86DD: (6, start)}.get(kind)
    return None


def parse_ipv4(data):
    header, length, bits = (data[0] & 15) * 4, number(data, 2), number(data, 6)
    require(data[0] >> 4 == 4 and 20 <= header <= length)
    return SimpleNamespace(
        source=data[12:16],
        length=length,
        payload=header,
        protocol=data[9],
        later=bits & 0x1FFF,
        more=bits & 0x2000,
        may_split=not bits & 0x4000,
        datagram=(data[12:20], data[4:6], data[9]),
    )


def parse_ipv6(data):
    require(data[0] >> 4 == 6)
    ip = SimpleNamespace(
        source=data[8:24], length=40 + number(data, 4), payload=40, protocol=data[6]
    )
    ip.later = ip.more = ip.may_split = headers = 0
    while ip.protocol in EXTENSIONS and not ip.later:
        require((headers := headers + 1) <= 8, "drop_too_many_headers")
        require(len(header := data[ip.payload : ip.payload + 8]) == 8)
        if ip.protocol == 44:
            ip.later, ip.more = number(header, 2) >> 3, ip.more or header[3] & 1
            ip.datagram = data[8:40], header[4:8]
        ip.payload += {44: 8, 51: (header[1] + 2) * 4}.get(ip.protocol, (header[1] + 1) * 8)
        ip.protocol = header[0]
        require(ip.payload <= ip.length)
    return ip


def parse(version, data):
    require(len(data) >= (20 if version == 4 else 40))
    return parse_ipv4(data) if version == 4 else parse_ipv6(data)


class Model:
    def __init__(self):
        self.datagrams = {}

    def verdict(self, frame):
        try:
            return self._decide(frame)
        except Verdict as verdict:
            return str(verdict)

    def _decide(self, frame):
        require(found := find_ip(frame), "passed")
        version, data = found[0], frame[found[1] :]
        require((data[16:20] if version == 4 else data[24:40]) == packed(VIP[version]), "passed")
        ip = parse(version, data)
        require(ip.length <= len(data))
        self.inner = data[: ip.length]

        if ip.later:
            verdict = self.datagrams.get(ip.datagram, "drop_fragment_before_first")
        else:
            try:
                verdict = self._transport(version, ip, data[ip.payload :], ip.length - ip.payload)
            except Verdict as early:
                verdict = str(early)
            if ip.more:
                self.datagrams[ip.datagram] = verdict

        if verdict == "forwarded" and ip.length > ROOM:
            return "fragmented" if ip.may_split else "drop_too_big"
        if verdict == "ping_answered":
            require(not (frame[0] | frame[6]) & 1)
            first = ip.source[0]
            require(
                first not in (0, 127) and first < 224
                if version == 4
                else first != 255 and any(ip.source[:8])
            )
        return verdict

    def _transport(self, version, ip, data, length):
        available = 0xFFFF if ip.more else length
        if ip.protocol == 6:
            require(length >= 20 and 20 <= (data[12] >> 4) * 4 <= available)
        elif ip.protocol == 17:
            require(length >= 8 and 8 <= number(data, 4) <= available)
        else:
            require(ip.protocol == (1 if version == 4 else 58), "passed")
            return self._icmp(version, data, length)
        return "forwarded" if number(data, 2) == 80 else "passed"

    def _icmp(self, version, data, length):
        require(length >= 8)
        if data[0] == (8 if version == 4 else 128):
            return "ping_answered"
        require(data[0] in (3, 11, 12) if version == 4 else data[0] < 128, "passed")
        try:
            quote = parse(version, data[8:])
        except Verdict:
            return "drop_malformed"
        require(8 + quote.payload <= length)
        ours = quote.source == packed(VIP[version]) and quote.protocol in (6, 17)
        require(ours and not quote.later, "passed")
        require(8 + quote.payload + 4 <= length)
        return "forwarded" if number(data, 8 + quote.payload) == 80 else "passed"

"""A setup in ExaBGP's words."""

import base64
import hashlib
import math
from string import Template

from lbctl.addresses import Address
from lbctl.announce.exabgp.setup import PeerSetup, Setup
from lbctl.bgp.protocol import Settings
from lbctl.config.bgp import Bgp
from lbctl.native import compiled


def _template() -> tuple[str, Template]:
    """What comes once, and what comes for each peer."""
    head, keyword, rest = compiled("exabgp.conf").read_text().partition("\nneighbor ")
    return head, Template(keyword + rest)


_HEAD, _NEIGHBOR = _template()  # read now: later there may be no descriptor, or a newer file


def configuration(setup: Setup) -> str:
    return _HEAD + "".join(_NEIGHBOR.substitute(_values(setup, peer)) for peer in setup.peers)


def settings(setup: Setup) -> Settings:
    return Settings(
        digest=hashlib.sha256(configuration(setup).encode()).hexdigest(),
        linger=setup.bgp.linger,
        graceful_restart=setup.bgp.graceful_restart,
        attributes={
            setup.session(peer): {
                f"ipv{hop.version}": _attributes(setup.bgp, peer, hop) for hop in peer.next_hops
            }
            for peer in setup.peers
        },
    )


def _values(setup: Setup, peer: PeerSetup) -> dict[str, object]:
    secret = base64.b64encode((peer.password or "").encode()).decode()
    return {
        "address": peer.address,
        "router_id": setup.router_id,
        "local_address": peer.local_address,
        "local_as": setup.bgp.local_as,
        "remote_as": peer.remote_as,
        "port": peer.port,
        "hold_time": math.ceil(setup.bgp.hold_time),
        "password": f'md5-password "{secret}";\n    md5-base64 true;' if secret else "",
        "graceful_restart": math.ceil(setup.bgp.graceful_restart) or "disable",
    }


def _attributes(bgp: Bgp, peer: PeerSetup, next_hop: Address) -> str:
    words = [f"next-hop {next_hop}"]
    if bgp.med is not None:
        words.append(f"med {bgp.med}")
    if bgp.prepend and peer.remote_as != bgp.local_as:
        words.append(f"as-path [ {f'{bgp.local_as} ' * (1 + bgp.prepend)}]")
    for name, values in ("community", bgp.communities), ("large-community", bgp.large_communities):
        if values:
            listed = " ".join(":".join(map(str, value)) for value in sorted(set(values)))
            words.append(f"{name} [ {listed} ]")
    return " ".join(words)

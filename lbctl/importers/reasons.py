"""What to say about the features of IPVS itself, whichever file names them."""

_AGENT = "run `lbctl agent attach` on each backend"

NAT = (
    f"NAT has no equivalent: lbctl tunnels packets, with direct return; {_AGENT}, "
    "have it listen on the VIP, and give it a route to clients that does not need the balancer"
)
GUE_PORT = (
    "lbctl sends GUE to UDP port 6080 only; on the backend, run `ip fou add port 6080 gue` "
    "or attach the agent"
)
TUNNEL_CHECKSUM = "the tunnel header gets no checksum; see that the backend does not require one"
PERSISTENCE = (
    'persistence becomes hash = "source", which has no timer and remembers no client: a change of '
    "backends, weights or health moves some clients' new flows; see that a session can bear that"
)
NETMASK = (
    "persistence for a whole subnet has no equivalent: each address is hashed by itself; "
    "use a steer rule for a subnet that must stay together"
)
ENGINE = "persistence engines have no equivalent: only addresses and ports are read; use a proxy"
FWMARK = (
    "left out: XDP runs before netfilter sets marks; "
    "write a service for the VIPs and ports that the firewall rule marks"
)
SCTP = "left out: lbctl balances TCP and UDP only; keep this service on IPVS"
ONE_PACKET = (
    "one-packet scheduling has no equivalent: the datagrams of a flow all reach one backend; "
    "have clients vary their source port"
)
THRESHOLD = "connection limits have no equivalent; set the limit on the backend"
SCHEDULER_FLAG = "left out: it means nothing to this scheduler; nothing to set"
NO_CHECK = "no health check, so every backend counts as up; give the service a check"

_SCHEDULERS = {
    ("rr", "lc"): "this scheduler ignored weights, so make them equal for an even spread",
    ("sh", "mh"): "it picks other backends than IPVS did, so expect clients to move once",
    ("dh", "lblc", "lblcr"): (
        "no hash is of the destination address, so give a VIP that must stay on one backend a "
        "service of its own"
    ),
    ("fo", "ovf"): "every backend takes flows at once, so mark the spares backup = true",
}


def one_method(forward: str) -> str:
    return f'a service has one method, and this one has forward = "{forward}"; {_AGENT}'


def scheduler(name: str, by_source: bool) -> str:
    advice = next(
        (advice for names, advice in _SCHEDULERS.items() if name.lower() in names),
        "shares follow the weights and not the load, so review the weights",
    )
    hashed = "the client's address" if by_source else "the 5-tuple"
    return f"scheduler {name} becomes weighted Maglev hashing of {hashed}; {advice}"

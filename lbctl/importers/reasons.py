"""What to say about the features of IPVS itself, whichever file names them."""

_AGENT = "run `lbctl agent attach` on each backend"

NAT = (
    f"NAT has no equivalent: lbctl forwards by IP-in-IP with direct return; {_AGENT}, "
    "have it listen on the VIP, and give it a route to clients that does not need the balancer"
)
DIRECT = f"direct routing becomes IP-in-IP; {_AGENT}, and allow for the outer header in the MTU"
TUNNEL = f"this tunnel becomes plain IP-in-IP; {_AGENT}"
PERSISTENCE = (
    "persistence has no equivalent: a flow stays on its backend, but a client's next flow may "
    "reach another; share session state among the backends"
)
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
SCHEDULER_FLAG = "scheduler flags have no equivalent: lbctl hashes the 5-tuple; nothing to set"
NO_CHECK = "no health check, so every backend counts as up; give the service a check"

_SCHEDULERS = {
    ("rr", "lc"): "this scheduler ignored weights, so make them equal for an even spread",
    ("sh", "mh"): "one client's flows may reach several backends, so share session state",
    ("fo", "ovf"): "every backend takes flows at once, so mark the spares backup = true",
}


def scheduler(name: str) -> str:
    advice = next(
        (advice for names, advice in _SCHEDULERS.items() if name.lower() in names),
        "shares follow the weights and not the load, so review the weights",
    )
    return f"scheduler {name} becomes weighted Maglev hashing of the 5-tuple; {advice}"

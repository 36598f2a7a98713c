from lbctl.addresses import format_endpoint, parse_address
from lbctl.lab.roles import Backend, Balancer
from lbctl.lab.site import BALANCERS

MEGABYTE = bytes(1 << 20)
PREFIXES = ("203.0.113.64/26", "2001:db8:f:1::/64")
SOURCES = (f"{BALANCERS.ipv4}0/24", f"{BALANCERS.ipv6}/64")


class Both(Balancer, Backend):
    """A balancer that is one of its own backends."""


def configure(balancer, text):
    """Forced, since one test's services replace another's."""
    balancer.configure(text)
    balancer.api.reload(force=True)


def own_address(machine, peer):
    return machine.ipv6 if ":" in peer else machine.ipv4


def explained(balancer, protocol, client, vip):
    ends = (format_endpoint(parse_address(end[0]), end[1]) for end in (client, vip))
    return balancer.api.explain(protocol, *ends)


def explained_connection(balancer, connected):
    return explained(balancer, "tcp", connected.getsockname(), connected.getpeername())

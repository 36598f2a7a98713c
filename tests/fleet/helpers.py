import contextlib
from concurrent.futures import ThreadPoolExecutor

from lbctl.lab.etcd import start_together
from lbctl.lab.host import wait_for
from lbctl.lab.site import Site
from tests.conftest import SMALL_TABLES

SHORT_LEASE = 'lease = "3s"'
BGP = (
    '[bgp]\nlocal_as = 65001\nconverge = 0\n[[bgp.peer]]\naddress = "192.0.2.1"\n'
    "remote_as = 65000\n"
)


@contextlib.contextmanager
def shared_site():
    with Site() as site:
        yield site
        for balancer in site.balancers:
            assert "Traceback" not in balancer.log()


def each(action, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(action, items))


def start_all(balancers, text):
    for balancer in balancers:
        balancer.configure(SMALL_TABLES + text)
    start_together(balancers)


def wait_for_agreement(balancers, size=None):
    def agreed():
        reports = [balancer.api.fleet() for balancer in balancers]
        return (
            all(
                each["agree"]
                and each["current"]
                and len(each["balancers"]) == (size or len(balancers))
                for each in reports
            )
            and reports[0]
        )

    return wait_for(agreed, "the fleet to agree", 30)


def wait_for_warning(balancer, words):
    def warned():
        return next((w for w in balancer.api.status(brief=True)["warnings"] if words in w), None)

    return wait_for(warned, f"{balancer.name} to warn of: {words}")


def addresses(balancer, name="web"):
    return [backend["address"] for backend in balancer.api.service(name)["backends"]]


def metrics(balancer):
    with balancer.socket("127.0.0.1") as connection:
        connection.connect(("127.0.0.1", 9479))
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        lines = connection.makefile().read().splitlines()
    return {k: float(v) for k, v in (n.rsplit(" ", 1) for n in lines if n.startswith("lbctl_"))}


@contextlib.contextmanager
def cut_off(site, balancer, *networks):
    """The router silently drops what the balancer sends to these networks."""
    rules = [f"from {balancer.ipv4} to {network} blackhole" for network in networks]
    site.router.ip(*(f"rule add {rule}" for rule in rules))
    try:
        yield
    finally:
        site.router.ip(*(f"rule del {rule}" for rule in rules))

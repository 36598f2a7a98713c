import contextlib
from concurrent.futures import ThreadPoolExecutor

from lbctl.lab.fleet import start_together
from lbctl.lab.host import wait_for
from lbctl.lab.site import Site
from tests.conftest import SMALL_TABLES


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


def restore(etcd, snapshot):
    """Replaces the cluster's data, as after a disaster."""
    etcd.kill()
    cluster = ",".join(f"{member.name}={member.peer_url}" for member in etcd.members)
    for member in etcd.members:
        member.run("rm", "-r", "/run/etcd")
        member.run(
            *("etcdctl", "snapshot", "restore", snapshot, "--data-dir", "/run/etcd"),
            *("--name", member.name, "--initial-cluster", cluster),
            *("--initial-advertise-peer-urls", member.peer_url),
        )
    etcd.start()

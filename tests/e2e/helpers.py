import threading

from lbctl.lab.host import wait_for
from lbctl.lab.site import VIP4, VIP6
from tests.conftest import SMALL_TABLES, service

VIPS = (VIP4, VIP6)
CHECK = (
    'check = { type = "http", path = "/healthz", '
    'interval = "100ms", timeout = "500ms", max_hold = 0 }'
)


def services(backends, extra="", flows=SMALL_TABLES):
    """`web` on TCP and `echo` on UDP. Checks of both ask the web server."""
    echo = 'protocol = "udp"\n' + extra.replace("{ type", "{ port = 80, type")
    return (
        flows
        + service("web", backends, extra=extra)
        + service("echo", backends, port=7, extra=echo)
    )


def start(site, backends, extra="", node=""):
    balancer = site.add_balancer()
    balancer.configure(node + services(backends, extra))
    balancer.start_daemon()
    site.route_vips(*site.balancers)
    return balancer


def reload(balancer, text):
    balancer.configure(text)
    balancer.api.reload()


def reached(site, vip=VIP4, tries=30):
    return {site.client.fetch(vip) for _ in range(tries)}


def echoed(connection, payload=b"hello", timeout=5):
    """The backend that echoes the datagram, or None."""
    connection.settimeout(timeout)
    try:
        connection.send(payload)
        name, _, echo = connection.recv(1 << 16).partition(b" ")
    except OSError:
        return None
    assert echo == payload
    return name.decode()


def backend_status(balancer, address, name="web"):
    return next(b for b in balancer.api.service(name)["backends"] if b["address"] == address)


def wait_for_health(balancer, address, health, name="web"):
    def settled():
        row = backend_status(balancer, address, name)
        return row if row["health"] == health else None

    return wait_for(settled, f"{address} to be {health}")


def wait_for_serving(balancer, count, name="web"):
    def settled():
        status = balancer.api.service(name)
        return (status["condition"], status["serving"]) == ("healthy", count)

    wait_for(settled, f"{count} backends to serve")


def refused(host, *command):
    """The one error that a command ends with."""
    result = host.lbctl(*command, check=False)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


class Stream(threading.Thread):
    """Numbered datagrams on several flows, each sent when the last has come back."""

    def __init__(self, site, flows=16):
        super().__init__()
        self.sockets = [site.client.udp(VIPS[n % 2]) for n in range(flows)]
        self.owners = [echoed(each) for each in self.sockets]
        self.sent, self.faults, self._stopping = 0, [], threading.Event()

    def run(self):
        while not self._stopping.wait(0.005):
            for connection, owner in zip(self.sockets, self.owners, strict=True):
                self.sent += 1
                if (answer := echoed(connection, b"%d" % self.sent)) != owner:
                    self.faults.append((self.sent, owner, answer))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self.join()

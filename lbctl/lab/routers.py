"""BIRD on a lab host, running the configuration that lbctl ships."""

import json
from pathlib import Path

from lbctl.lab.host import Host, wait_for
from lbctl.lab.site import require_programs
from lbctl.native import compiled

_BIRD_SOCKET = "/run/bird.ctl"


def next_hops(router: Host, vip: str) -> set[str]:
    """The gateways of the kernel's host route to `vip`."""
    family = "-6" if ":" in vip else "-4"
    routes = json.loads(router.run("ip", "-json", family, "route", "show", vip).stdout)
    hops = [hop for route in routes for hop in route.get("nexthops", [route])]
    return {hop["gateway"] for hop in hops if "gateway" in hop}


def is_listening(router: Host) -> bool:
    return bool(router.run("ss", "-Hltn", "sport", "179").stdout)


class Bird:
    def __init__(self, router: Host, config: Path | None = None) -> None:
        require_programs({"bird": "bird2", "birdc": "bird2"})
        self.router = router
        config = config or compiled("bird.conf")
        router.run("bird", "-p", "-c", config)
        self.process = router.start("bird.log", "bird", "-f", "-c", config, "-s", _BIRD_SOCKET)
        wait_for(lambda: is_listening(router), "BIRD to listen")

    def ask(self, command: str) -> str:
        return self.router.run("birdc", "-s", _BIRD_SOCKET, command).stdout

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

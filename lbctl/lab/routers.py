"""Real routing daemons on a lab host, running the configurations that lbctl ships."""

import json
import shutil
from pathlib import Path

from lbctl.errors import LbctlError
from lbctl.lab.host import Host, wait_for
from lbctl.lab.site import require_programs
from lbctl.native import compiled

_BIRD_SOCKET = "/run/bird.ctl"
_FRR_PROGRAMS = Path("/usr/lib/frr")
_FRR_RUN = "/run/frr"


def next_hops(router: Host, vip: str) -> set[str]:
    """The gateways of the kernel's host route to `vip`."""
    family = "-6" if ":" in vip else "-4"
    routes = json.loads(router.run("ip", "-json", family, "route", "show", vip).stdout)
    hops = [hop for route in routes for hop in route.get("nexthops", [route])]
    return {hop["gateway"] for hop in hops if "gateway" in hop}


def _listening(router: Host) -> bool:
    return bool(router.run("ss", "-Hltn", "sport", "179").stdout)


class Bird:
    def __init__(self, router: Host, config: Path | None = None) -> None:
        require_programs({"bird": "bird2", "birdc": "bird2"})
        self.router = router
        config = config or compiled("bird.conf")
        router.run("bird", "-p", "-c", config)
        self.process = router.start("bird.log", "bird", "-f", "-c", config, "-s", _BIRD_SOCKET)
        wait_for(lambda: _listening(router), "BIRD to listen")

    def ask(self, command: str) -> str:
        return self.router.run("birdc", "-s", _BIRD_SOCKET, command).stdout

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


class Frr:
    def __init__(self, router: Host) -> None:
        if not (_FRR_PROGRAMS / "bgpd").exists():
            raise LbctlError("the lab needs more programs; run: apt install frr")
        self.router = router
        # FRR runs as its own user, and keeps files under /var/tmp that would outlive the host.
        router.sh(f"install -d -o frr -g frr {_FRR_RUN}; mount -t tmpfs tmpfs /var/tmp")
        shutil.copy(compiled("frr.conf"), router.path(f"{_FRR_RUN}/frr.conf"))
        self._start("zebra")
        self._start("bgpd")
        router.run("vtysh", "--config_dir", _FRR_RUN, "--inputfile", f"{_FRR_RUN}/frr.conf")
        wait_for(lambda: _listening(router), "FRR to listen")

    def ask(self, command: str) -> str:
        return self.router.run("vtysh", "--config_dir", _FRR_RUN, "-c", command).stdout

    def _start(self, name: str) -> None:
        options = ("--config_file", "/dev/null", "--vty_port", "0", "--log", "stdout")
        self.router.start("frr.log", _FRR_PROGRAMS / name, *options)
        wait_for(self.router.path(f"{_FRR_RUN}/{name}.vty").exists, f"FRR's {name}")

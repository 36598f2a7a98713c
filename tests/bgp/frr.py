"""FRR on a lab host, running the configuration that lbctl ships."""

import shutil
from pathlib import Path

from lbctl.errors import LbctlError
from lbctl.lab.host import Host, wait_for
from lbctl.lab.routers import is_listening
from lbctl.native import compiled

_FRR_PROGRAMS = Path("/usr/lib/frr")
_FRR_RUN = "/run/frr"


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
        wait_for(lambda: is_listening(router), "FRR to listen")

    def ask(self, command: str) -> str:
        return self.router.run("vtysh", "--config_dir", _FRR_RUN, "-c", command).stdout

    def _start(self, name: str) -> None:
        options = ("--config_file", "/dev/null", "--vty_port", "0", "--log", "stdout")
        self.router.start("frr.log", _FRR_PROGRAMS / name, *options)
        wait_for(self.router.path(f"{_FRR_RUN}/{name}.vty").exists, f"FRR's {name}")

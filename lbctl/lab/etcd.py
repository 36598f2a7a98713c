"""A real etcd cluster on lab hosts."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lbctl.lab.host import wait_for
from lbctl.lab.roles import Machine
from lbctl.lab.site import CLIENTS, Site, require_programs


class EtcdMember(Machine):
    options: Sequence[str | Path] = ()
    scheme = "http"

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.ipv4}:2379"

    @property
    def peer_url(self) -> str:
        return f"http://{self.ipv4}:2380"

    def launch(self) -> None:
        """Its data is in the host's /run, so that a busy disk does not cause elections."""
        self.process = self.start(
            *("etcd.log", "etcd", "--name", self.name, "--data-dir", "/run/etcd"),
            *("--listen-client-urls", self.url, "--advertise-client-urls", self.url),
            *("--listen-peer-urls", self.peer_url, "--initial-advertise-peer-urls", self.peer_url),
            *self.options,
        )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def is_up(self) -> bool:
        return self.process.poll() is None


class Etcd:
    """On the clients' segment, which the balancers reach through the router."""

    def __init__(self, site: Site, size: int = 1) -> None:
        require_programs({"etcd": "etcd-server", "etcdctl": "etcd-client"})
        self.members = [
            site.add_machine(EtcdMember, f"etcd{n}", CLIENTS, 50 + n) for n in range(1, size + 1)
        ]
        self.client_options: Sequence[str | Path] = ()
        cluster = ",".join(f"{member.name}={member.peer_url}" for member in self.members)
        for member in self.members:
            member.options = ("--initial-cluster", cluster, "--election-timeout", "600")

    def table(self, extra: str = "") -> str:
        """The `[fleet]` table for a balancer."""
        return f"[fleet]\netcd = {json.dumps([member.url for member in self.members])}\n{extra}\n"

    def start(self) -> None:
        for member in self.members:
            member.launch()
        wait_for(self.leader, "etcd to elect a leader", 60)

    def kill(self) -> None:
        for member in self.members:
            member.kill()

    def ctl(
        self, *arguments: str | Path, stdin: str = "", check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        living = [member for member in self.members if member.is_up()]
        endpoints = "--endpoints=" + ",".join(member.url for member in living)
        command = ("etcdctl", endpoints, *self.client_options, *arguments)
        return living[0].run(*command, stdin=stdin, check=check)

    def leader(self) -> EtcdMember | None:
        answer = self.ctl("endpoint", "status", "--write-out=json", check=False).stdout
        reports: list[Any] = json.loads(answer or "null") or []
        leading = [
            each["Endpoint"]
            for each in reports
            if each["Status"]["header"]["member_id"] == each["Status"].get("leader")
        ]
        return next((member for member in self.members if member.url in leading), None)

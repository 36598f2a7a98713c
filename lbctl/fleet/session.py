"""One balancer's connection to its fleet."""

import re
import socket

from pydantic import BaseModel

from lbctl.config.fleet import Fleet
from lbctl.fleet import keys
from lbctl.fleet.etcd import Etcd
from lbctl.fleet.ledger import Ledger
from lbctl.fleet.mirror import Mirror
from lbctl.fleet.presence import Presence
from lbctl.fleet.roster import Roster
from lbctl.kernel.netlink import Link


def default_name(interface: Link | None) -> str:
    """Host names alone are often alike: in containers, or on machines made from one image."""
    host = re.sub(r"[^A-Za-z0-9_-]", "_", socket.gethostname().partition(".")[0]).lstrip("-")
    address = interface and (interface.address(4) or interface.address(6))
    return f"{host or 'lb'}-{address or identity_of(interface)}"


def identity_of(interface: Link | None) -> str:
    return interface.mac.hex() if interface and interface.mac else ""


class Session:
    """Run `mirror.run()` and `presence.run()` to keep it up."""

    def __init__(self, settings: Fleet, interface: Link | None) -> None:
        self.settings = settings
        self.name, self.identity = settings.name or default_name(interface), identity_of(interface)
        self.etcd = Etcd(settings)
        self.ledger = Ledger(self.etcd)
        self.mirror = Mirror(self.etcd, keys.LIVE)
        self.roster = Roster(self.mirror)
        self.presence = Presence(self.etcd, self.mirror, self.name, settings.lease, self._has_rival)

    @property
    def problem(self) -> str | None:
        """Why this balancer is out of touch."""
        cause = self.mirror.problem or self.presence.problem
        return cause or (None if self.presence.joined else "etcd has not answered")

    def publish(self, topic: str, record: BaseModel | None) -> None:
        value = record.model_dump_json(by_alias=True).encode() if record else None
        self.presence.publish(topic, value)

    def _has_rival(self) -> bool:
        holder = self.roster.nodes.get(self.name)
        return bool(holder and holder.identity != self.identity)

"""Tells the BGP speaker which VIPs this node should attract."""

import logging
from collections.abc import Mapping
from pathlib import Path

from lbctl.addresses import Vip
from lbctl.announce.exabgp.speaker import Speaker
from lbctl.config.schema import Config
from lbctl.control.store import Store
from lbctl.decide.routes import Readiness, intent_for
from lbctl.errors import LbctlError
from lbctl.kernel.netlink import Link

log = logging.getLogger("lbctl")


class Announcer:
    def __init__(self, run_dir: Path, store: Store) -> None:
        self.speaker = Speaker(run_dir)
        self.drained = store.load_drained()
        self.stopping = False
        self.problem: str | None = None
        self._basis: tuple[object, object] = None, None
        self._closed = False

    @staticmethod
    def check(config: Config, links: Mapping[int, Link]) -> None:
        Speaker.prepare(config.bgp, links, config.node.interface, config.vips)

    async def follow(self, config: Config, links: Mapping[int, Link]) -> None:
        """Sessions keep their last settings while the interface lacks addresses for new ones."""
        if self._closed or (self._basis[0] is config and self._basis[1] is links):
            return
        self._basis, before = (config, links), self.problem
        try:
            setup = Speaker.prepare(config.bgp, links, config.node.interface, config.vips)
        except LbctlError as error:
            self.problem = f"BGP keeps its last settings: {error}"
            if self.problem != before:
                log.warning("%s", self.problem, extra={"kind": "bgp"})
            return
        self.problem = None
        await self.speaker.configure(setup)

    def update(self, config: Config, problem: str | None, ready: Mapping[str, Readiness]) -> None:
        if self.drained or self.stopping:
            problem = "the daemon is stopping" if self.stopping else "the node is drained"
        by_vip: dict[Vip, list[Readiness]] = {}
        for name, service in config.services.items():
            for vip in service.vip:
                by_vip.setdefault(vip, []).append(ready[name])
        self.speaker.update({vip: intent_for(problem, each) for vip, each in by_vip.items()})

    async def close(self, keep_routes: bool) -> None:
        self._closed = True
        await self.speaker.close(keep_routes)

"""`lbctl demo --fleet`: five balancers and three etcd members, upset under live connections."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from lbctl.lab.etcd import Etcd
from lbctl.lab.fleet import cut_off, start_together, wait_for_agreement
from lbctl.lab.host import wait_for
from lbctl.lab.load import Load
from lbctl.lab.narration import Results, report_cost, wait_for_routes
from lbctl.lab.roles import Balancer
from lbctl.lab.routers import Bird
from lbctl.lab.site import BACKENDS, VIP4, VIP6, Site

_NODE = """
[flows]
capacity = 65536

[bgp]
local_as = 65001
peer = [{ address = "192.0.2.1", remote_as = 65000 }]
"""
_SERVICES = """
[service.web]
vip = ["{vip4}", "{vip6}"]
port = 80
backends = {backends}
check = {{ type = "http", path = "/healthz", interval = "250ms", timeout = "1s", max_hold = 0 }}
"""
_EDITS_EACH = 10


class FleetDemo:
    def __init__(self, site: Site, narrate: Callable[[str], None]) -> None:
        self._site, self._say = site, narrate
        self.etcd = Etcd(site, size=3)

    def build(self) -> None:
        site = self._site
        self._say("Building a fleet in network namespaces; this machine's network is not touched.")
        self._say("\n  client -> BIRD router =ECMP=> 5 XDP balancers =IP-in-IP=> 4 web servers")
        self._say("                                 '--> etcd, 3 members")
        Bird(site.router)
        self.etcd.start()
        backends = [site.add_backend().ipv4 for _ in range(4)]
        for _ in range(5):
            site.add_balancer().configure(_NODE + self.etcd.table('lease = "4s"'))
        start_together(site.balancers)
        file = site.directory / "services.toml"
        file.write_text(_SERVICES.format(vip4=VIP4, vip6=VIP6, backends=backends[:3]))
        self._command(site.balancers[0], "apply", str(file))
        wait_for_routes(self._site, 5)
        self._show_fleet()

    def play(self) -> Results:
        return {"upset": self.upset(), "isolate_balancer": self.isolate_balancer()}

    def upset(self) -> Results:
        one, two, *_, last = balancers = self._site.balancers
        self._say("\n1. Under live connections, all at once:")
        with Load(self._site.client) as load:
            with cut_off(self._site, last, *(member.ipv4 for member in self.etcd.members)):
                self._say(f"   {last.name} is cut off from etcd")
                accepted = self._edit_from_both(one, two)
                wait_for(lambda: not last.api.fleet()["connected"], f"{last.name} to notice")
                self._command(last, "backend", "drain", "web", self._site.backends[0].ipv4)
            self._say(f"   {last.name} is connected again")
            self._show_fleet()
        services = [{each["name"] for each in b.api.services()} for b in balancers]
        lost = [name for name in accepted if not all(name in each for each in services)]
        self._say(f"   {len(lost)} of {len(accepted)} accepted edits are missing on any balancer")
        return {"accepted": len(accepted), "lost": lost, **report_cost(load, self._say)}

    def isolate_balancer(self) -> Results:
        victim = self._site.balancers[2]
        self._say(f"\n2. {victim.name} alone loses its way to the backends")
        with Load(self._site.client) as load, cut_off(self._site, victim, f"{BACKENDS.ipv4}0/24"):
            began = time.monotonic()
            wait_for_routes(self._site, 4)
            self._say(f"   it withdrew its routes after {time.monotonic() - began:.1f} s")
            serving = [each.api.service("web")["serving"] for each in self._site.balancers]
            self._say(f"   no backend was condemned: each balancer has {min(serving)} serving")
            self._show_fleet()
        wait_for_routes(self._site, 5)
        self._say("   with the path mended, it is back")
        return {"serving": serving, **report_cost(load, self._say)}

    def mend(self) -> None:
        for member in self.etcd.members:
            if not member.is_up():
                member.launch()

    def _edit_from_both(self, one: Balancer, two: Balancer) -> list[str]:
        leader = wait_for(self.etcd.leader, "etcd's leader")
        backend, accepted = self._site.backends[-1].ipv4, list[str]()

        def edit(balancer: Balancer, first_port: int) -> None:
            for port in range(first_port, first_port + _EDITS_EACH):
                balancer.api.add_service(f"port{port}", vip=VIP4, port=port, backends=[backend])
                accepted.append(f"port{port}")

        self._say(f"   {one.name} and {two.name} each add {_EDITS_EACH} services")
        with ThreadPoolExecutor() as pool:
            editors = [pool.submit(edit, one, 1000), pool.submit(edit, two, 2000)]
            wait_for(lambda: accepted or any(each.done() for each in editors), "the first edit")
            leader.kill()
            self._say(f"   etcd's leader, {leader.name}, is killed")
            for editor in editors:
                editor.result()
        self._command(two, "backend", "add", "web", backend)
        return accepted

    def _command(self, balancer: Balancer, *words: str) -> None:
        self._say(f"\n   {balancer.name}$ lbctl {' '.join(words)}")
        result = balancer.lbctl(*words, check=False)
        for line in (result.stdout + result.stderr).splitlines():
            self._say(f"   {line}".rstrip())

    def _show_fleet(self) -> None:
        wait_for_agreement(self._site.balancers)
        self._command(self._site.balancers[0], "fleet")
        self._say("")

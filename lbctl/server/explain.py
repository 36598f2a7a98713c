"""Says where a flow's next packet would go, from the same maps that the packet would meet."""

from lbctl.addresses import Flow, format_endpoint
from lbctl.api.types import Explanation
from lbctl.config import features
from lbctl.control.reconciler import Balancer
from lbctl.datapath import layout, tables
from lbctl.datapath.layout import Exit, Feature
from lbctl.placement import maglev, matching
from lbctl.placement.owners import MAX_CANDIDATES
from lbctl.server.snapshot import next_hop

_FAMILIES = {4: 0, 6: 1}
_WRAPPINGS = {"ipip": "", "gue": "GUE over ", "gre": "GRE over "}
_HASHED = {
    "flow": "it hashes",
    "source": "its source hashes",
    "destination-port": "its port hashes",
}
_FORMER_MODES: dict[int, maglev.HashMode] = {
    0: "flow",
    Feature.FORMER_SOURCE: "source",
    Feature.FORMER_PORT: "destination-port",
}


def explain(balancer: Balancer, flow: Flow) -> Explanation:
    """Call it under the balancer's lock."""
    result = Explanation(
        service=None,
        backend=None,
        verdict="passed",
        decided_by=None,
        new_flow_backend=None,
        candidates=[],
        hash=None,
        slot=None,
        next_hop=None,
        steps=[f"Note that {balancer.problem}."] if balancer.problem else [],
    )
    services = balancer.datapath.writer.index.services
    if frontend := matching.most_specific(services, flow):
        _Trace(balancer, flow, services[frontend], result).run(frontend)
    else:
        result["steps"].append(_unmatched(balancer, flow))
    return result


def _unmatched(balancer: Balancer, flow: Flow) -> str:
    services = balancer.config.services.values()
    on_vip = (s for s in services if any(each.has_address(flow.vip) for each in s.frontends))
    if not (ports := [f"{service.protocol} {port}" for service in on_vip for port in service.port]):
        return f"{flow.vip} is not a VIP, so the packet goes to the host."
    return (
        f"No service has {flow.protocol} port {flow.port} of this VIP, so the packet goes to the "
        f"host. The VIP has {', '.join(ports[:20])}."
    )


class _Trace:
    """Takes the steps of choose.h and candidates.h. Members are IDs, and zero is none."""

    def __init__(self, balancer: Balancer, flow: Flow, number: int, result: Explanation) -> None:
        self._balancer, self._flow, self._number, self._result = balancer, flow, number, result
        self._state, writer = balancer.datapath.maps.state, balancer.datapath.writer
        self._members, self._chunks = writer.members, writer.arena
        self._name = result["service"] = self._state.services[number].name.decode()
        self._membership = balancer.memberships[self._name]
        self._plan, self._policy = self._membership.plan, self._membership.plan.policy
        self._say = result["steps"].append

    def run(self, frontend: matching.Frontend) -> None:
        flow, through = self._flow, "" if frontend.exact else f", as part of {frontend}"
        where = f"{flow.protocol} {format_endpoint(flow.vip, flow.port)}"
        self._say(f"{where} is service {self._name}{through}: {self._membership.reason}.")
        if not self._admitted():
            return
        remembered, hashed = self._remembered(), self._hashed()
        candidates = self._candidates(remembered or hashed, hashed)
        if member := remembered or hashed or next(iter(candidates), 0):
            self._result["decided_by"] = "connection table" if remembered else "maglev"
            self._follow(member)
        else:
            self._drop("drop_no_backend", "The packet is dropped.")

    def _drop(self, verdict: str, why: str) -> None:
        self._result["verdict"] = verdict
        self._say(why)

    def _admitted(self) -> bool:
        client, policy = self._flow.client, self._policy
        access = policy.access[_FAMILIES[client.version]][int(client)] if policy.access else 0
        if access == features.DENIED:
            self._drop("drop_denied", f"{client} is on the deny list, so the packet is dropped.")
        elif access == features.UNLISTED:
            self._drop("drop_not_allowed", f"{client} is not on the allow list, so it is dropped.")
        if access:
            return False
        if policy.new_flow_limit:
            self._say(f"New flows beyond {policy.new_flow_limit} a second are dropped.")
        if policy.quic:
            self._say("A routable QUIC connection ID names its backend. Any other goes as follows.")
        return True

    def _remembered(self) -> int:
        if self._state.features[self._number] & Feature.NO_LOOKUP:
            self._say("The service is stateless, so the connection table is not asked.")
            return 0
        programs = self._balancer.datapath.programs
        if (
            entry := programs.flows[self._flow.vip.version].find(self._flow, programs.clock)
        ) is None:
            self._say("The connection table does not have this flow.")
            return 0
        record = self._members.record(entry.member)
        found = f"The connection table has it on {self._members.address(entry.member)}"
        if record.keeps_flows_of != self._number:
            why = "is failing its check" if record.listed else "has been removed"
            self._say(f"{found}, which {why}, so the flow moves.")
            return 0
        self._say(f"{found} ({entry.state}, idle about {entry.idle_seconds}s), where it stays.")
        return entry.member

    def _table(self) -> int:
        client, steering = self._flow.client, self._policy.steering
        if steering and (rule := steering[_FAMILIES[client.version]][int(client)]):
            if table := self._state.policies[self._number].subsets[rule - 1]:
                self._say(f"Steer rule {rule} has {client}, so only its backends are used.")
                return int(table)
            self._say(f"Steer rule {rule} has {client}, but none of its backends serves.")
        return int(self._state.tables[self._number])

    def _hashed(self) -> int:
        flow, plan, mode, result = self._flow, self._plan, self._policy.hash, self._result
        slot = result["slot"] = maglev.slot_of(flow, plan.hash_seed, plan.table_size, mode)
        digest = result["hash"] = f"{maglev.flow_hash(flow, plan.hash_seed, mode):016x}"
        if not (table := self._table()):
            self._say("The service has no backend for a new flow.")
            return 0
        member = tables.member_in(self._chunks, table, slot)
        backend = result["new_flow_backend"] = str(self._members.address(member))
        self._say(
            f"As a new flow {_HASHED[mode]} to {digest}: "
            f"slot {slot} of {plan.table_size}, which is {backend}."
        )
        self._mention_former_hash(table)
        return member

    def _mention_former_hash(self, table: int) -> None:
        present, plan = self._state.features[self._number], self._plan
        if present & Feature.FORMER_HASH:
            mode = _FORMER_MODES[present & (Feature.FORMER_SOURCE | Feature.FORMER_PORT)]
            slot = maglev.slot_of(self._flow, plan.hash_seed, plan.table_size, mode)
            backend = self._members.address(tables.member_in(self._chunks, table, slot))
            self._say(
                f'In mid-flow with no entry, it keeps hash = "{mode}" from when the service was '
                f"stateless: slot {slot}, which is {backend}."
            )

    def _candidates(self, chosen: int, hashed: int) -> list[int]:
        history = self._state.policies[self._number].history
        if not self._policy.second_chance or not (chosen or self._flow.protocol == "tcp"):
            return []
        owners = (
            tables.owners_in(self._chunks, history, self._result["slot"] or 0) if history else []
        )
        pool = {n: self._members.record(n) for n in (chosen, hashed if history else 0, *owners)}
        able = [n for n, record in pool.items() if record.keeps_flows_of == self._number]
        able.sort(key=lambda n: pool[n].role == layout.Role.FAILING or not pool[n].exit)
        addresses = [str(self._members.address(n)) for n in able[:MAX_CANDIDATES]]
        self._result["candidates"] = addresses
        if len(addresses) > 1:
            self._say(f"Second chance: in mid-flow, {', then '.join(addresses)} are asked.")
        else:
            self._say("Second chance: no other backend has owned this slot lately.")
        return able

    def _follow(self, member: int) -> None:
        address, record = self._members.address(member), self._members.record(member)
        service, result = self._balancer.config.services[self._name], self._result
        hop = self._balancer.hops[address].by(service.forward)
        result["backend"], result["next_hop"] = str(address), next_hop(hop)
        role = self._membership.roles[[each.address for each in service.backends].index(address)]
        standing = self._balancer.monitor.states(self._name, service).get(address)
        health = f"{standing.health}: {standing.reason}" if standing else "not checked"
        self._say(f"Backend {address} is {role} ({health}).")
        if not record.exit:
            why = f"The packet is dropped for want of a next hop: {hop.problem}."
            return self._drop("drop_no_next_hop", why)
        result["verdict"] = "forwarded"
        if record.exit == Exit.LOCAL:
            return self._say("That is this balancer, so the packet goes to the host.")
        form = "as it is"
        if service.forward != "direct":
            form = f"in {_WRAPPINGS[service.forward]}IPv{address.version} from {hop.source}"
        return self._say(
            f"The packet leaves {hop.device} {form}, through {hop.neighbour} at "
            f"{bytes(record.next_hop_mac).hex(':')}; up to {record.room} bytes fit."
        )

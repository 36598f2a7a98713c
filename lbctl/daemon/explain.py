"""Says where a flow's next packet would go, from the same maps that the packet would meet."""

from lbctl.addresses import Flow, format_endpoint
from lbctl.api.types import Explanation
from lbctl.daemon.balancer import Balancer
from lbctl.daemon.snapshot import next_hop
from lbctl.decide import maglev
from lbctl.decide.plan import Frontend


def explain(balancer: Balancer, flow: Flow) -> Explanation:
    """Call it under the balancer's lock."""
    result = Explanation(
        service=None,
        backend=None,
        verdict="passed",
        decided_by=None,
        new_flow_backend=None,
        hash=None,
        slot=None,
        next_hop=None,
        steps=[f"Note that {balancer.obstacle}."] if balancer.obstacle else [],
    )
    writer, endpoint = balancer.datapath.writer, format_endpoint(flow.vip, flow.port)
    number = writer.index.services.get(Frontend(flow.vip, flow.protocol, flow.port))
    if number is None:
        result["steps"].append(_unmatched(balancer, flow))
        return result
    name = result["service"] = balancer.datapath.maps.state.services[number].name.decode()
    membership = balancer.memberships[name]
    result["steps"].append(f"{flow.protocol} {endpoint} is service {name}: {membership.reason}.")

    member = _remembered(balancer, flow, number, result)
    chosen = _hashed(balancer, flow, name, number, result)
    if member or chosen:
        result["decided_by"] = "connection table" if member else "maglev"
        _follow(balancer, name, member or chosen or 0, result)
    else:
        result["verdict"] = "drop_no_backend"
        result["steps"].append("The packet is dropped.")
    return result


def _unmatched(balancer: Balancer, flow: Flow) -> str:
    services = balancer.config.services.values()
    ports = [f"{s.protocol} {port}" for s in services if flow.vip in s.vip for port in s.port]
    if not ports:
        return f"{flow.vip} is not a VIP, so the packet goes to the host."
    return (
        f"No service has {flow.protocol} port {flow.port} of this VIP, so the packet goes to the "
        f"host. The VIP has {', '.join(ports[:20])}."
    )


def _remembered(balancer: Balancer, flow: Flow, service: int, result: Explanation) -> int | None:
    programs, members = balancer.datapath.programs, balancer.datapath.writer.members
    entry = programs.flows[flow.vip.version].find(flow, programs.clock)
    if entry is None:
        result["steps"].append("The connection table does not have this flow.")
        return None
    record, address = members.record(entry.member), members.address(entry.member)
    found = f"The connection table has it on {address}"
    if record.keeps_flows_of != service:
        why = "is failing its check" if record.listed else "has been removed"
        result["steps"].append(f"{found}, which {why}, so the flow moves.")
        return None
    result["steps"].append(
        f"{found} ({entry.state}, idle about {entry.idle_seconds}s), where it stays."
    )
    return entry.member


def _hashed(
    balancer: Balancer, flow: Flow, name: str, service: int, result: Explanation
) -> int | None:
    writer, plan = balancer.datapath.writer, balancer.memberships[name].plan
    slot = result["slot"] = maglev.slot_of(flow, plan.hash_seed, plan.table_size)
    digest = result["hash"] = f"{maglev.flow_hash(flow, plan.hash_seed):016x}"
    if (member := writer.tables.lookup(service, slot)) is None:
        result["steps"].append("The service has no backend for a new flow.")
        return None
    backend = result["new_flow_backend"] = str(writer.members.address(member))
    result["steps"].append(
        f"As a new flow it hashes to {digest}: "
        f"slot {slot} of {plan.table_size}, which is {backend}."
    )
    return member


def _follow(balancer: Balancer, name: str, member: int, result: Explanation) -> None:
    members = balancer.datapath.writer.members
    address, record = members.address(member), members.record(member)
    hop, service = balancer.hops[address], balancer.config.services[name]
    result["backend"], result["next_hop"] = str(address), next_hop(hop)
    index = [backend.address for backend in service.backends].index(address)
    role = balancer.memberships[name].roles[index]
    standing = balancer.monitor.standings(name, service).get(address)
    health = f"{standing.health}: {standing.reason}" if standing else "not checked"
    result["steps"].append(f"Backend {address} is {role} ({health}).")
    if record.exit:
        result["verdict"] = "forwarded"
        result["steps"].append(
            f"The packet leaves {hop.device} in IPv{address.version} from {hop.source}, through "
            f"{hop.neighbour} at {bytes(record.next_hop_mac).hex(':')}; "
            f"up to {record.room} bytes fit."
        )
    else:
        result["verdict"] = "drop_no_next_hop"
        result["steps"].append(f"The packet is dropped for want of a next hop: {hop.trouble}.")

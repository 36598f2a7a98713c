"""The trace behind `explain` names the verdict and the backend that the program does."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lbctl.addresses import Flow
from lbctl.config.problems import ConfigError
from lbctl.datapath.trace import look_up, trace
from lbctl.decide.health import HealthState
from tests.conftest import SMALL_TABLES, service
from tests.packets.frames import ACK, SYN, VIP, destination_of, quick
from tests.packets.rig import TX, hop

BACKENDS = [*(f"10.0.1.{n}" for n in range(1, 11)), "2001:db8:b::1"]
CLIENTS = [f"198.51.100.{n}" for n in (1, 70, 140, 200)] + ["2001:db8:c::1", "2001:db8:d::1"]
FATES = ["serving"] * 3 + ["absent", "draining", "backup", "down", "no route"]
OPTIONS = {
    "second_chance": st.sampled_from([True, True, False]),
    "forward": st.sampled_from(["ipip", "gue", "gre"]),
    "hash": st.sampled_from(["flow", "source", "destination-port"]),
    "stateless": st.booleans(),
    "on_failure": st.sampled_from(["keep", "move"]),
    "min_healthy": st.sampled_from([0, 1]),
    "deny": st.just(["198.51.100.200/32"]),
    "allow": st.just(["198.51.100.64/26", "198.51.100.128/25", "2001:db8:c::/48"]),
    "new_flow_limit": st.just(100_000_000),
    "vip": st.just(["203.0.113.0/24", VIP[6]]),
    "port": st.just("1-100"),
    "steer": st.booleans(),
    "quic": st.just(True),
}
# A step is the service's options and each backend's fate. Most steps change only the fates.
STEPS = st.tuples(
    st.none() | st.fixed_dictionaries({}, optional=OPTIONS),
    st.lists(st.sampled_from(FATES), min_size=len(BACKENDS), max_size=len(BACKENDS))
    | st.sampled_from(BACKENDS).map(
        lambda x: ["serving" if b == x else "draining" for b in BACKENDS]
    ),
)


@pytest.fixture(scope="module")
def rig(new_rig):
    return new_rig(SMALL_TABLES + service("web", BACKENDS[:1]))


def configure(rig, protocol, options, fates):
    keys = {"second_chance": True, "protocol": protocol, "table_size": 251} | options
    where = {key: keys.pop(key) for key in ("vip", "port") if key in keys}
    steer, quic = keys.pop("steer", None), keys.pop("quic", None) and protocol == "udp"
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    fate = {b: each for b, each in zip(BACKENDS, fates, strict=True) if each != "absent"}
    if steer is not None and fate:
        rule = f'clients = "198.51.100.0/25", backends = {json.dumps(list(fate)[:2])}'
        lines.append(f"steer = {{ {rule}, exclusive = {json.dumps(steer)} }}")
    lines += ["quic = { server_id_length = 2 }"] * bool(quic)
    flags = {"draining": ", drain = true", "backup": ", backup = true"}
    rows = [f'{{ address = "{b}"{flags.get(each, "")} }}' for b, each in fate.items()]
    rig.configure(
        SMALL_TABLES
        + service("web", rows, **{"vip": list(VIP.values())} | where, extra="\n".join(lines)),
        states={b: HealthState("down") for b in fate if fate[b] == "down"},
        hops={b: hop(4, mac=None, no_route="none") for b in fate if fate[b] == "no route"},
    )


def compare(rig, protocol, client, client_port, port):
    vip = VIP[6 if ":" in client else 4]
    ends = (
        f"[{a}]:{n}" if ":" in a else f"{a}:{n}" for a, n in ((client, client_port), (vip, port))
    )
    flow = Flow.parse(protocol, *ends)
    facts, expected = look_up(rig.datapath, flow), ("passed", None)
    if facts:
        found = trace(flow, facts)
        sent = found.verdict.name == "FORWARDED"
        expected = (
            found.verdict.name.lower(),
            str(facts.members[found.member].backend) if sent else None,
        )
    opens = facts and not facts.entry and facts.new_flow.member
    number = 6 if protocol == "tcp" else 17
    action, out, verdict = rig.judge(
        quick(client, client_port, SYN if opens else ACK, vip, port, number)
    )
    assert (verdict, destination_of(out) if action == TX else None) == expected


@given(st.sampled_from(["tcp", "udp"]), st.lists(STEPS, min_size=1, max_size=12))
@example(  # the service keeps its former hash, and then flows with entries lose their backend
    "tcp",
    [
        ({"stateless": True, "second_chance": False}, ["serving"] * 11),
        ({"stateless": True, "second_chance": False, "hash": "source"}, ["serving"] * 11),
        (None, ["absent"] * 6 + ["serving"] * 5),
    ],
)
@settings(max_examples=max(150, settings().max_examples // 20))
def test_any_history_is_traced_as_it_is_forwarded(rig, protocol, steps):
    rig.configure(SMALL_TABLES)
    rig.flush()
    rig.forget()
    options = {}
    for number, (changed, fates) in enumerate(steps):
        options = options if changed is None else changed
        try:
            configure(rig, protocol, options, fates)
        except ConfigError:  # the options exclude each other
            options = {}
            configure(rig, protocol, options, fates)
        for client in CLIENTS:
            # A flow that is as old as the service, one from the last step, and a new one.
            for client_port, port in (
                (1000, 80),
                (2000 + number, 80),
                (2001 + number, 80),
                (1, 81),
            ):
                compare(rig, protocol, client, client_port, port)

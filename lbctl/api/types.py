"""The JSON that the API and `--json` give. docs/openapi.json is generated from these."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12


class NextHop(TypedDict):
    device: str | None
    via: str | None
    mac: str | None
    source: str | None
    mtu: int | None
    problem: str | None


class BackendStatus(TypedDict):
    service: str
    address: str
    weight: int
    drain: bool
    backup: bool
    role: Literal["serving", "warming", "standby", "draining", "out"]
    health: Literal["unknown", "up", "down"]
    reason: str
    since: float | None
    packets: int
    bytes: int
    flows: int
    next_hop: NextHop


class ServiceStatus(TypedDict):
    name: str
    protocol: str
    vips: list[str]
    ports: list[int]
    condition: Literal["healthy", "starting", "failing", "empty"]
    reason: str
    serving: int
    configured: int
    packets: int
    bytes: int
    new_flows: int
    drops: int
    backends: list[BackendStatus]


class FlowTableStatus(TypedDict):
    family: int
    capacity: int
    entries: int


class PeerStatus(TypedDict):
    address: str
    remote_as: int
    state: str
    since: float | None
    last_error: str | None


class RouteStatus(TypedDict):
    vip: str
    announced: bool
    reason: str


class BgpStatus(TypedDict):
    enabled: bool
    drained: bool
    speaker_pid: int | None
    last_error: str | None
    peers: list[PeerStatus]
    routes: list[RouteStatus]


class ReloadStatus(TypedDict):
    at: float
    error: str | None


class Rates(TypedDict):
    packets: float
    bytes: float
    drops: float
    new_flows: float


class Status(TypedDict):
    release: str
    pid: int
    time: float
    started: float
    config: str
    interface: str
    mode: Literal["native", "generic"] | None
    programmed: bool
    warnings: list[str]
    last_reload: ReloadStatus
    rates: Rates
    verdicts: dict[str, int]
    drops: dict[str, int]
    events: dict[str, int]
    flow_tables: list[FlowTableStatus]
    bgp: BgpStatus
    services: list[ServiceStatus]


class Explanation(TypedDict):
    service: str | None
    backend: str | None
    verdict: str
    decided_by: Literal["connection table", "maglev"] | None
    new_flow_backend: str | None
    hash: str | None
    slot: int | None
    next_hop: NextHop | None
    steps: list[str]


class FlowRow(TypedDict):
    service: str
    protocol: str
    client: str
    vip: str
    backend: str
    state: str
    idle: int


class OpenFlows(TypedDict):
    flows: int


class ServiceChange(TypedDict):
    service: str
    change: Literal["added", "removed", "changed"]
    details: list[str]
    moved: float | None  # the share of the table that moves; given by a dry run


class Outcome(TypedDict):
    applied: bool
    changes: list[ServiceChange]


class ReloadRequest(TypedDict):
    force: NotRequired[bool]
    dry_run: NotRequired[bool]


class ApplyRequest(ReloadRequest):
    text: str
    source: NotRequired[str]


class EditRequest(ReloadRequest):
    """`values` has the configuration's own keys. A null removes a key."""

    values: NotRequired[dict[str, Any]]


class Event(TypedDict):
    time: float
    level: str
    kind: str
    message: str
    fields: dict[str, Any]


class Failure(TypedDict):
    error: str

"""Judges whether the balancer's driver, and whatever is wired to it, suit XDP."""

from collections.abc import Iterator

from lbctl.api.types import Status
from lbctl.doctor.answers import Heard
from lbctl.doctor.findings import Finding, Step, broken, ok, warning
from lbctl.doctor.nic import Nic


def judge(status: Status, before: Nic, after: Nic, heard: Heard) -> list[Finding]:
    found = [*_sending(status["interface"], before, after), *_receiving(status, after, heard)]
    return found or [ok(Step.OFFLOADS, "no sign of XDP_TX failures, LRO or unfinished checksums")]


def _sending(name: str, before: Nic, after: Nic) -> Iterator[Finding]:
    veth = after.driver == "veth"
    cure = (
        f"on the other end of {name}, run: ethtool -K PEER gro on"
        if veth
        else f"give {name} a transmit queue for each CPU, and longer rings: ethtool -L, ethtool -G"
    )
    if (lost := after.xdp_tx_failures - before.xdp_tx_failures) > 0:
        yield broken(Step.OFFLOADS, f"{name} lost {lost:,} XDP_TX frames just now", cure)
    elif after.xdp_tx_failures:
        detail = f"{name} lost {after.xdp_tx_failures:,} XDP_TX frames earlier, and none just now"
        yield warning(Step.OFFLOADS, detail, f"if that recurs, {cure}")


def _receiving(status: Status, nic: Nic, heard: Heard) -> Iterator[Finding]:
    name, generic = status["interface"], status["mode"] == "generic"
    peer = f"on the other end of {name} (a veth's peer, or a guest's tap), run: ethtool -K PEER"
    if nic.lro:
        detail = f"{name} merges segments (LRO) into frames that are too big to forward"
        yield broken(Step.OFFLOADS, detail, f"run: ethtool -K {name} lro off")
    if any(reply.bad_checksum for reply in heard.replies.values()):
        # Generic XDP forwards the socket buffer, which remembers that its checksum is to come.
        detail = f"packets reach {name} with unfinished checksums, and XDP passes them on so"
        yield (warning if generic else broken)(Step.OFFLOADS, detail, f"{peer} tx off")
    if generic and (too_big := status["drops"].get("too_big")):
        detail = f"{too_big:,} packets were too big; generic XDP may be given unsegmented frames"
        yield warning(Step.OFFLOADS, detail, f"{peer} tso off gso off")

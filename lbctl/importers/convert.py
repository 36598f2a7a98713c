"""From a site to a configuration that is known to be valid."""

import re
from dataclasses import dataclass

from lbctl.config import schema
from lbctl.config.node import INTERFACE_PATTERN
from lbctl.errors import LbctlError
from lbctl.importers.model import Site
from lbctl.importers.notes import Note, Notes
from lbctl.importers.render import render
from lbctl.importers.services import translate

PLACEHOLDER = "CHANGE-ME"


@dataclass(frozen=True)
class Imported:
    config: str
    notes: tuple[Note, ...]
    services: int
    interface_advice: str  # empty if the user named the interface


def convert(site: Site, source: str, interface: str | None) -> Imported:
    interface, advice = _interface(interface, site.interface)
    parts = list(translate(site.virtual_servers))
    config = render(source, interface, advice, site.notes, parts)
    services = schema.parse(config, f"the import of {source}").services
    notes = Notes()
    for each in (site.notes, *(part.notes for part in parts)):
        notes.extend(each)
    return Imported(config, tuple(notes), len(services), advice)


def _interface(given: str | None, found: str | None) -> tuple[str, str]:
    if given is not None:
        if not re.fullmatch(INTERFACE_PATTERN, given):
            raise LbctlError(f"--interface {given!r}: name a network interface, such as eth0")
        return given, ""
    if found and re.fullmatch(INTERFACE_PATTERN, found):
        return found, "taken from VRRP; confirm that traffic for the VIPs arrives on it"
    return PLACEHOLDER, "fill in the interface that traffic for the VIPs arrives on"

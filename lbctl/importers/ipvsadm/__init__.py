"""Reads the output of `ipvsadm-save -n`."""

from lbctl.errors import LbctlError
from lbctl.importers import source
from lbctl.importers.ipvsadm.rules import read_rules
from lbctl.importers.ipvsadm.table import RuleTable
from lbctl.importers.model import Site


def read(path: str) -> Site:
    rules = list(read_rules(path))
    if not rules:
        name = source.name_of(path)
        raise LbctlError(f"{name}: holds no rules; give the output of `ipvsadm-save -n`, as root")
    table = RuleTable()
    for rule in rules:
        table.apply(rule)
    return table.site()

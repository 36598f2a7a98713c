"""One line of rules as its options."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lbctl.addresses import Address, parse_address, parse_endpoint
from lbctl.importers import source
from lbctl.importers.notes import Line

SHORT = {
    "-A": "add-service",
    "-E": "edit-service",
    "-D": "delete-service",
    "-a": "add-server",
    "-e": "edit-server",
    "-d": "delete-server",
    "-C": "clear",
    "-t": "tcp-service",
    "-u": "udp-service",
    "-f": "fwmark-service",
    "-6": "ipv6",
    "-s": "scheduler",
    "-b": "sched-flags",
    "-p": "persistent",
    "-M": "netmask",
    "-o": "ops",
    "-r": "real-server",
    "-g": "gatewaying",
    "-i": "ipip",
    "-m": "masquerading",
    "-w": "weight",
    "-x": "u-threshold",
    "-y": "l-threshold",
}


@dataclass(frozen=True, slots=True)
class Rule:
    line: Line
    command: str
    options: dict[str, list[str]]  # by long name, each with the words that follow it

    def value(self, option: str, default: str | None = None) -> str:
        words = self.options.get(option, [] if default is None else [default])
        if len(words) != 1:
            raise self.line.error(f"give --{option} with one value")
        return words[0]

    def endpoint(self, option: str) -> tuple[Address, int]:
        """The port is 0 where none is written."""
        word = self.value(option)
        try:
            return parse_endpoint(word)
        except ValueError:
            pass
        try:
            return parse_address(word), 0
        except ValueError:
            remedy = "save the rules with `ipvsadm-save -n`, which writes no names"
            raise self.line.error(f"{word!r} is not a numeric ADDRESS:PORT; {remedy}") from None


def read_rules(path: str) -> Iterator[Rule]:
    for line in source.read_lines(path):
        if text := line.text.partition("#")[0].strip():
            yield _rule(source.require_decoded(replace(line, text=text)))


def _rule(line: Line) -> Rule:
    text = re.sub(r"^(sudo\s+)?(\S*/)?ipvsadm\s+", "", line.text)
    if not re.match(r"--?\w", text):
        raise line.error("not a rule; give the output of `ipvsadm-save -n`, not of `ipvsadm -L`")
    options = _options(deque(word.strip("\"'") for word in text.split()), line)
    command = next(iter(options))
    return Rule(line, command, options)


def _options(words: deque[str], line: Line) -> dict[str, list[str]]:
    options: dict[str, list[str]] = {}
    while words:
        name, attached = _option(words.popleft())
        if name in options:
            raise line.error(f"--{name} is given twice; write one rule on each line")
        options[name] = [attached] if attached else []
        while words and not re.match(r"--?[A-Za-z]|-6$", words[0]):
            options[name].append(words.popleft())
    return options


def _option(word: str) -> tuple[str, str]:
    """The long name, and the value in `--weight=3` or `-w3`."""
    if word.startswith("--"):
        name, _, value = word[2:].partition("=")
        return name, value
    return SHORT.get(word[:2], word[1:2]), word[2:]

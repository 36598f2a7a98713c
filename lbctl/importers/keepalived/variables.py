"""`$NAME=value` definitions, which are filled in where they are used."""

import re
from pathlib import Path

from lbctl.importers.notes import Line
from lbctl.importers.source import MAX_LINE_LENGTH

MAX_SUBSTITUTIONS = 100
DEFINITION = re.compile(r"\$([A-Za-z_]\w*)=(.*)", re.DOTALL)

_USE = re.compile(r'\$\{(\w+)\}|\$(\w+)(?![^\s"])')


class Variables:
    def __init__(self, config_id: str | None) -> None:
        self.values = {"_HASH": "#", "_BANG": "!"}
        if config_id is not None:
            self.values["_INSTANCE"] = config_id

    def fill(self, text: str, line: Line) -> str:
        """Stops at a value of several lines, since those may define what later ones use."""
        for _ in range(MAX_SUBSTITUTIONS):
            if "$" not in text or "\n" in text or (filled := self._fill_one(text, line)) is None:
                return text
            if len(text := filled) > MAX_LINE_LENGTH:
                raise line.error(f"expands past the limit of {MAX_LINE_LENGTH} characters")
        raise line.error(
            f"needs over {MAX_SUBSTITUTIONS} substitutions; look for a variable that uses itself"
        )

    def _fill_one(self, text: str, line: Line) -> str | None:
        for use in _USE.finditer(text):
            name = use[1] or use[2]
            value = str(Path(line.file).parent.absolute()) if name == "_PWD" else None
            if (value := self.values.get(name, value)) is not None:
                return text[: use.start()] + value + text[use.end() :]
        return None

"""Numbers and addresses in the input. A bad one is an error that names its line."""

import re

from lbctl.addresses import Address, parse_address
from lbctl.importers.notes import Line

MAX_IPVS_WEIGHT = 2**31 - 1


def whole_number(word: str, line: Line, high: int = 2**32 - 1) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", word) or int(word) > high:
        raise line.error(f"{word!r} is not a whole number from 0 to {high}")
    return int(word)


def port(word: str, line: Line) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", word) or int(word) > 0xFFFF:
        raise line.error(f"{word!r} is not a port; write a number up to 65535")
    return int(word)


def seconds(word: str, line: Line) -> float:
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]*)?|\.[0-9]+", word):
        raise line.error(f"{word!r} is not a time; write seconds, such as 3 or 0.5")
    return float(word)


def address(word: str, line: Line) -> Address:
    try:
        return parse_address(word)
    except ValueError as error:
        raise line.error(f"{word!r} is not an address; {error}") from None

"""Makes others' text safe for a log line, a terminal or a comment."""


def printable(text: bytes | str, most: int | None = 120) -> str:
    """One line. White space becomes spaces, and any other unprintable character an escape."""
    head = (text.decode(errors="replace") if isinstance(text, bytes) else text)[:most]
    safe = (c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in head)
    return "".join(safe)[:most].strip()

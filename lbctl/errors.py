"""The failures that a user can act on."""


class LbctlError(Exception):
    """Its text names the cause and the remedy, and is shown with no traceback."""


class NotFound(LbctlError):
    """A request names something that does not exist."""

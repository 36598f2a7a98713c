"""Where the control socket is, and who may use it."""

import grp
from pathlib import Path

from lbctl import places
from lbctl.config.schema import Config
from lbctl.errors import LbctlError

_MAX_SOCKET_PATH = 107


def socket_path(config: Config) -> Path:
    path = Path(config.node.run_dir, places.SOCKET_NAME)
    if len(bytes(path)) > _MAX_SOCKET_PATH:
        raise LbctlError(f"{path} is too long for a socket; choose a shorter node.run_dir")
    return path


def group_id(config: Config) -> int | None:
    try:
        return grp.getgrnam(config.node.api_group).gr_gid if config.node.api_group else None
    except KeyError:
        name = config.node.api_group
        raise LbctlError(
            f"node.api_group: there is no group {name}; run: groupadd {name}"
        ) from None

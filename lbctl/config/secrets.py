"""Reads the secrets that a configuration names into it, so that nothing later needs the files."""

import re
from dataclasses import replace
from pathlib import Path

from lbctl import files
from lbctl.config.bgp import PASSWORD_PATTERN, PASSWORD_REMEDY, Bgp, Peer
from lbctl.config.schema import Config
from lbctl.errors import LbctlError


def read_into(config: Config) -> Config:
    return replace(config, bgp=with_passwords(config.bgp)) if config.bgp else config


def with_passwords(bgp: Bgp) -> Bgp:
    return bgp.model_copy(update={"peer": tuple(map(_with_password, bgp.peer))})


def _with_password(peer: Peer) -> Peer:
    if peer.password_file is None:
        return peer
    key, path = f"bgp.peer.password_file of {peer.address}", Path(peer.password_file)
    try:
        secret = files.read(path).decode("latin-1").rstrip("\r\n")
    except OSError as error:
        raise LbctlError(
            f"{key}: cannot read {path} ({error.strerror}); put the secret there, readable by root"
        ) from None
    if not re.fullmatch(PASSWORD_PATTERN, secret):
        raise LbctlError(f"{key}: {path} holds no usable secret; {PASSWORD_REMEDY}")
    return peer.model_copy(update={"password": secret})

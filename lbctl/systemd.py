"""The sd_notify protocol: one datagram to the socket that systemd names."""

import contextlib
import os
import socket


def notify(state: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        name = "\0" + address[1:] if address.startswith("@") else address
        channel.sendto(state.encode(), socket.MSG_DONTWAIT, name)

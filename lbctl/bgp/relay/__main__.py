"""Started by ExaBGP. However the relay ends, it takes ExaBGP with it."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import sys
from pathlib import Path

from lbctl.bgp import protocol
from lbctl.bgp.process import Process, hold_lock
from lbctl.bgp.relay.server import Relay

_MAX_LOG = 1 << 20


def _listen() -> socket.socket:
    """The socket gets its name only once it listens, so a refusal means a dead relay."""
    draft = Path(f"{protocol.SOCKET}.new")
    draft.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(draft))
    listener.listen()
    draft.rename(protocol.SOCKET)
    return listener


def _bound_log() -> None:
    log = sys.stderr.fileno()
    if os.fstat(log).st_size > _MAX_LOG:
        with contextlib.suppress(OSError):
            shutil.copyfile(protocol.LOG, protocol.OLD_LOG)
        os.ftruncate(log, 0)


async def _run(exabgp: Process) -> None:
    def each_tick() -> None:
        exabgp.send(protocol.PULSE)
        _bound_log()

    relay = Relay(json.loads(os.environ["LBCTL_BGP_SETTINGS"]))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, relay.end, "it was told to stop")
    await asyncio.start_unix_server(relay.serve, sock=_listen(), limit=protocol.MAX_LINE)
    endings = {
        asyncio.create_task(relay.work()): "the relay stopped",
        asyncio.create_task(relay.exabgp.listen()): "it exited",
        asyncio.create_task(relay.exabgp.silence.watch(each_tick)): "it stopped answering",
    }
    done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    first = done.pop()
    relay.last_report(endings[first])
    first.result()


def main() -> None:
    os.umask(0o177)
    os.chdir(sys.argv[1])
    exabgp = Process.holding(Path(protocol.EXABGP_LOCK))
    if exabgp is None or exabgp.pid != os.getppid():
        raise SystemExit("the relay runs only under the ExaBGP that lbctl starts")
    try:
        hold_lock(Path(protocol.RELAY_LOCK))
        asyncio.run(_run(exabgp))
    finally:
        # On SIGTERM too ExaBGP would only close its sockets, and it may be hung.
        exabgp.send(signal.SIGKILL)


if __name__ == "__main__":
    main()

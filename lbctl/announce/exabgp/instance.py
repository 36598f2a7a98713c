"""Starts, finds and ends the one ExaBGP that belongs to a directory."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

from lbctl import files
from lbctl.announce.exabgp import render
from lbctl.announce.exabgp.setup import Setup
from lbctl.bgp import protocol
from lbctl.bgp.process import Process, lock_holder
from lbctl.errors import LbctlError

_INHERITED = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE")
_EXABGP_OPTIONS = {
    "exabgp_daemon_user": "root",  # as its default, nobody, it could not reread its configuration
    "exabgp_api_cli": "false",
    "exabgp_api_respawn": "false",
    "exabgp_log_destination": "stderr",
    "exabgp_log_level": "WARNING",
    "exabgp_log_short": "false",
}
_WITHDRAWAL_TIME = 10.0

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Instance:
    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        self._child: subprocess.Popen[bytes] | None = None

    def pid(self) -> int | None:
        if self._child and self._child.poll() is None:
            return self._child.pid
        return lock_holder(self.directory / protocol.EXABGP_LOCK)

    def write_configuration(self, setup: Setup) -> None:
        """Raises files.NotWritten. One that is there already needs no room on the disk."""
        path, content = self.directory / protocol.CONFIG, render.configuration(setup).encode()
        with suppress(OSError):
            if path.read_bytes() == content:
                return
        files.write(path, content, durable=False)

    def start(self, setup: Setup) -> None:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        self.directory.chmod(0o700)
        self.write_configuration(setup)
        (self.directory / protocol.OPTIONS).write_text("")  # in place of the host's own
        (self.directory / protocol.SOCKET).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            (self.directory / protocol.LOG).replace(self.directory / protocol.OLD_LOG)
        with open(self.directory / protocol.LOG, "ab", opener=_private) as log:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "lbctl.bgp.launcher", self.directory],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=self._environment(setup),
                start_new_session=True,
            )

    async def connect(self) -> Streams:
        """Connects to the relay, and waits for it if ExaBGP is still starting."""
        path = self.directory / protocol.SOCKET
        for _ in range(int(protocol.START_TIME / 0.02)):
            try:
                return await asyncio.open_unix_connection(path, limit=protocol.MAX_LINE)
            except ConnectionRefusedError:
                raise LbctlError("its relay is gone") from None
            except FileNotFoundError:
                if self.pid() is None:
                    raise LbctlError(f"it did not start: {self._last_words()}") from None
            await asyncio.sleep(0.02)
        raise LbctlError(f"its relay did not start; see {self.directory / protocol.LOG}")

    async def stop(self) -> None:
        """Has the relay withdraw everything first, if it still can."""
        await self._signal(protocol.RELAY_LOCK, signal.SIGTERM, _WITHDRAWAL_TIME)
        await self.kill()
        for name in (protocol.CONFIG, protocol.SOCKET):
            with suppress(OSError):
                (self.directory / name).unlink()

    async def kill(self) -> None:
        if self._child and self._child.poll() is None:
            with closing(Process(self._child.pid)) as child:  # it may not have its lock yet
                child.send(signal.SIGKILL)
                await child.ends_within(protocol.PATIENCE)
            self._child.poll()
        for lock in (protocol.EXABGP_LOCK, protocol.RELAY_LOCK):
            await self._signal(lock, signal.SIGKILL, protocol.PATIENCE)

    async def _signal(self, lock: str, number: signal.Signals, wait: float) -> None:
        if process := Process.holding(self.directory / lock):
            with closing(process):
                process.send(number)
                await process.ends_within(wait)

    def _environment(self, setup: Setup) -> dict[str, str]:
        first = render.settings(setup)
        first["attributes"] = {}  # they may be too long for a variable, and follow on the socket
        return {
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
            **_EXABGP_OPTIONS,
            "PATH": os.defpath,
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            "EXABGP_ROOT": str(self.directory),
            "EXABGP_ENVFILE": str(self.directory / protocol.OPTIONS),
            "LBCTL_PYTHON": sys.executable,
            "LBCTL_BGP_DIR": str(self.directory),
            "LBCTL_BGP_SETTINGS": json.dumps(first),
        }

    def _last_words(self) -> str:
        log = self.directory / protocol.LOG
        lines = log.read_text(errors="replace").splitlines()
        telling = [line.strip() for line in lines if line.strip() and "md5" not in line.lower()]
        return f"{telling[-1][-200:]}; see {log}" if telling else f"see {log}"

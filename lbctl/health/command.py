"""The command check. No shell is involved: the backend is named in the environment."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator

from lbctl import libc
from lbctl.config.check import CommandCheck
from lbctl.health.target import Inconclusive, Target, Unhealthy, is_local
from lbctl.printable import printable

_KEPT_BYTES = 256


async def probe_command(check: CommandCheck, target: Target) -> str:
    loop = asyncio.get_running_loop()
    with _started(check, target) as process, contextlib.ExitStack() as cleanup:
        assert process.stdout
        pipe, output, ended = process.stdout.fileno(), bytearray(), asyncio.Event()

        def read() -> None:
            with contextlib.suppress(BlockingIOError):
                if not (data := os.read(pipe, 1 << 16)):
                    loop.remove_reader(pipe)
                output.extend(data[: _KEPT_BYTES - len(output)])

        os.set_blocking(pipe, False)
        exit_notice = libc.pidfd_open(process.pid)
        cleanup.callback(os.close, exit_notice)
        for descriptor, callback in ((pipe, read), (exit_notice, ended.set)):
            loop.add_reader(descriptor, callback)
            cleanup.callback(loop.remove_reader, descriptor)
        await ended.wait()
        read()
    if process.returncode:
        said = printable(bytes(output))
        raise Unhealthy(f"exit status {process.returncode}" + (f": {said}" if said else ""))
    return "exit status 0"


@contextlib.contextmanager
def _started(check: CommandCheck, target: Target) -> Iterator[subprocess.Popen[bytes]]:
    """Whatever the command has started ends with it."""
    environment = {
        "PATH": os.environ.get("PATH", os.defpath),
        "LBCTL_BACKEND": str(target.backend),
        "LBCTL_VIP": str(target.vip),
        "LBCTL_PORT": str(target.port),
    }
    try:
        process = subprocess.Popen(
            check.command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )
    except OSError as error:
        cause = f"cannot run {printable(check.command[0])}: {error.strerror}"
        raise Inconclusive(cause if is_local(error) else f"{cause}; mend check.command") from None
    try:
        yield process
    finally:
        # The group's ID cannot have been reused, because its leader has not been reaped yet.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.poll()
        assert process.stdout
        process.stdout.close()

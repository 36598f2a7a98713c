"""Starts and stops the daemon. However it ends, the data path stays as it is."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from lbctl import __version__, logs, systemd
from lbctl.config import schema, text
from lbctl.config.schema import Config
from lbctl.control.access import socket_path
from lbctl.control.changes import Changes, Terms, refuse_losses, refuse_overflow
from lbctl.control.maintenance import Maintenance
from lbctl.control.reconciler import Balancer
from lbctl.datapath import programs
from lbctl.datapath.balancer import DataPath
from lbctl.errors import LbctlError
from lbctl.fleet.fleet import Fleet
from lbctl.kernel import libbpf, netlink, pins
from lbctl.kernel.bpf import Handle
from lbctl.network.watcher import Network
from lbctl.server.handlers import Handlers
from lbctl.server.server import Server
from lbctl.server.status import generic_mode_warning

log = logging.getLogger("lbctl")


def run(path: Path, force: bool, log_format: str) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    gc.disable()  # until it is ready: starting makes many lasting objects, and little garbage
    pins.require_privileges()
    libbpf.library()
    content = text.read_bytes(path)
    config = schema.parse(text.decode(content, path), str(path))
    interface = netlink.xdp_interface(netlink.current_links(), config.node.interface)
    directory = pins.directory(config.node.pin_dir, programs.ROLE, interface.name)
    socket_path(config)
    pins.prepare(directory)
    with programs.lock(directory, interface.name, "see: lbctl status"):
        fresh = not any(directory.iterdir())
        try:
            with _own_run_dir(config):
                programs.hook(interface, directory).require_free()
                logs.start(log_format)
                _tune_interpreter()
                asyncio.run(_serve(path, content, config, DataPath(directory, config), force))
        finally:
            if fresh and not (directory / "link").exists():
                pins.remove(directory)


def _own_run_dir(config: Config) -> Handle:
    run_dir = Path(config.node.run_dir)
    run_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
    return pins.lock(
        run_dir, f"another lbctl daemon uses {run_dir}; give this one its own node.run_dir"
    )


def _tune_interpreter() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each probe in flight takes one
    sys.setswitchinterval(0.001)  # a worker thread delays the event loop by no more than this
    gc.set_threshold(20_000, 20, 50)  # a large configuration is a great many lasting objects


async def _serve(
    path: Path, content: bytes, config: Config, datapath: DataPath, force: bool
) -> None:
    balancer = Balancer(config, datapath, await Network.open())
    changes, upkeep = Changes(balancer, path, content), Maintenance(balancer)
    fleet = Fleet(balancer, changes, upkeep)
    config = await fleet.first_config()
    members, inherited = datapath.writer.members, datapath.writer.live_services()
    sizes = {name: sum(1 for _ in members.listed(number)) for name, number in inherited.items()}
    refuse_losses(path, sizes, config, force or changes.holds_revision)
    for cost in refuse_overflow(path, datapath.overflow(config), force):
        log.warning("%s", cost)
    log.info("lbctl %s starting%s", __version__, ", adopting the data path" if inherited else "")

    server = Server(Handlers(balancer, changes, upkeep, fleet))
    ending, hangup = _catch_signals()
    # Routes that the last daemon left must not lapse while a large configuration is programmed.
    balancer.vet(config)
    await balancer.announcer.follow(config, balancer.network.links)
    vouching = asyncio.create_task(upkeep.vouch())
    await balancer.configure(config)
    if warning := generic_mode_warning(balancer):
        log.warning("%s", warning, extra={"kind": "node"})
    await fleet.follow_settings(starting=True)

    jobs: list[Coroutine[None, None, None]] = [
        balancer.reconcile(),
        balancer.network.follow(balancer.touch),
        *(upkeep.beat(), upkeep.sweep(), upkeep.save()),
        _reload_on_hangup(changes, hangup),
    ]
    tasks: list[asyncio.Future[Any]] = [ending, vouching, *map(asyncio.create_task, jobs)]
    await fleet.settle()
    await server.configure(balancer.config)
    tasks.append(asyncio.create_task(_follow_settings(changes, balancer, server)))
    gc.enable()
    systemd.notify("READY=1")
    log.info("ready (services: %d)", len(balancer.config.services))
    done, _ = await asyncio.wait([*tasks, fleet.failure], return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()  # a job that has failed ends the daemon, as a crash would

    systemd.notify("STOPPING=1")
    await changes.stop()
    restarting = ending.result() == signal.SIGUSR2
    await asyncio.gather(fleet.close(parting=not restarting), _leave(balancer, restarting))
    balancer.monitor.stop()
    await upkeep.save_now()
    await server.close()
    log.info("stopped; the data path goes on forwarding")


def _catch_signals() -> tuple["asyncio.Future[signal.Signals]", asyncio.Event]:
    loop, hangup = asyncio.get_running_loop(), asyncio.Event()
    ending: asyncio.Future[signal.Signals] = loop.create_future()

    def end(number: signal.Signals) -> None:
        if not ending.done():
            ending.set_result(number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2):
        loop.add_signal_handler(number, end, number)
    loop.add_signal_handler(signal.SIGHUP, hangup.set)
    return ending, hangup


async def _leave(balancer: Balancer, restarting: bool) -> None:
    balancer.announcer.stopping = not restarting
    async with balancer.lock:
        balancer.announce()
    await balancer.announcer.close(keep_routes=restarting)


async def _reload_on_hangup(changes: Changes, hangup: asyncio.Event) -> None:
    while await hangup.wait():
        hangup.clear()
        with contextlib.suppress(LbctlError):  # it is logged, and shown by status
            await changes.reload(Terms())


async def _follow_settings(changes: Changes, balancer: Balancer, server: Server) -> None:
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 if server.problems else None):
                await changes.applied.wait()
        changes.applied.clear()
        await server.configure(balancer.config)

"""Being able to write to etcd must not amount to being root on every balancer."""

from collections.abc import Mapping

from lbctl.config.problems import ConfigError, problem
from lbctl.config.schema import Config
from lbctl.config.service import Service

_REMEDY = (
    "a command check runs as root, so each balancer's file must list it in fleet.allow_commands"
)


def require_allowed(services: Mapping[str, Service], file: Config, source: str) -> None:
    """The commands of the file's own services are allowed too, since root wrote them."""
    own = {None, *map(_command, file.services.values())}
    problems = [
        problem(["service", name, "check", "command"], command, _REMEDY)
        for name, service in services.items()
        if (command := _command(service)) not in own
        and not (command and file.fleet and file.fleet.allows(command))
    ]
    if problems:
        raise ConfigError(source, problems)


def _command(service: Service) -> tuple[str, ...] | None:
    return getattr(service.check, "command", None)

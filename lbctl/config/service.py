"""A `[service.NAME]` table."""

from functools import cached_property, lru_cache
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, PlainValidator, model_validator

from lbctl.addresses import Address, Protocol, parse_host_address
from lbctl.config.check import Check, parse_check
from lbctl.config.discovery import Discoverable
from lbctl.config.values import (
    Flag,
    HostAddress,
    OneOrMany,
    Port,
    Section,
    as_list,
    choice,
    duration,
    integer,
    require_distinct,
)
from lbctl.decide import maglev
from lbctl.decide.plan import Frontend

MAX_FRONTENDS = 16_384

T = TypeVar("T", Address, int)


class Backend(Section):
    address: HostAddress
    weight: Annotated[int, integer(0, 65535)] = 100
    drain: Flag = False
    backup: Flag = False


@lru_cache(maxsize=1 << 15)
def _plain_backend(text: str) -> Backend:
    """Shared, since a large file names the same backends in service after service."""
    parse_host_address(text)
    return Backend.model_validate({"address": text})


def _backend(value: object) -> Backend:
    if isinstance(value, dict):
        return Backend.model_validate(value)
    return _plain_backend(value if isinstance(value, str) else "")


def _few_enough(value: object) -> object:
    if isinstance(value, list) and len(value) > maglev.MAX_BACKENDS:
        raise ValueError(
            f"lists {len(value)} backends, and the limit is {maglev.MAX_BACKENDS}; "
            "split the service"
        )
    return as_list(value)


def _distinct_backends(backends: tuple[Backend, ...]) -> tuple[Backend, ...]:
    require_distinct(backend.address for backend in backends)
    return backends


def _some_distinct(items: tuple[T, ...]) -> tuple[T, ...]:
    if not items:
        raise ValueError("list at least one")
    require_distinct(items)
    return items


class Service(Discoverable):
    vip: Annotated[OneOrMany[HostAddress], AfterValidator(_some_distinct)]
    port: Annotated[OneOrMany[Port], AfterValidator(_some_distinct)]
    protocol: Annotated[Protocol, choice("tcp", "udp")] = "tcp"
    backends: Annotated[
        tuple[Annotated[Backend, PlainValidator(_backend)], ...],
        BeforeValidator(_few_enough),
        AfterValidator(_distinct_backends),
    ] = ()
    table_size: Annotated[int, integer(2, maglev.MAX_SIZE), AfterValidator(maglev.check_size)] = (
        maglev.DEFAULT_SIZE
    )
    check: Annotated[Check | None, PlainValidator(parse_check)] = None
    slow_start: Annotated[float, duration("0s", "1h")] = 0.0
    min_healthy: Annotated[int, integer(0, maglev.MAX_BACKENDS)] = 1
    on_failure: Annotated[Literal["keep", "move"], choice("keep", "move")] = "keep"
    announce: Annotated[
        Literal["healthy", "always", "never"], choice("healthy", "always", "never")
    ] = "healthy"

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if len(self.backends) > self.table_size:
            raise ValueError("has more backends than table slots; raise table_size")
        if len(self.vip) * len(self.port) > MAX_FRONTENDS:
            raise ValueError(f"has over {MAX_FRONTENDS} pairs of VIP and port; use fewer")
        return self

    @cached_property
    def frontends(self) -> tuple[Frontend, ...]:
        return tuple(Frontend(vip, self.protocol, port) for vip in self.vip for port in self.port)

    @property
    def sample_vips(self) -> tuple[Address, ...]:
        """One address for each entry of `vip`, for probes to go to."""
        return self.vip

    @property
    def check_port(self) -> int:
        return (self.check and self.check.port) or self.port[0]

    @cached_property
    def addresses(self) -> frozenset[Address]:
        return frozenset(backend.address for backend in self.backends)


def same(one: Service | None, other: Service | None) -> bool:
    """An edit keeps the identity of the services that it leaves alone, which spares comparing."""
    return one is other or one == other

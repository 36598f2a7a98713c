"""The `[fleet]` table."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from lbctl.config.values import (
    AbsolutePath,
    OneOrMany,
    Section,
    duration,
    matching,
    require_distinct,
)

MAX_ENDPOINTS = 16
NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}"
_URL = r"(https?)://([a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*\.?|\[[0-9a-f:.]+\])(?::(\d{1,5}))?/?"

Commands = tuple[tuple[str, ...], ...]


def _endpoint(value: object) -> str:
    text = value.strip().lower() if isinstance(value, str) else ""
    if "@" in text:
        raise ValueError("give the user and the password in keys of their own")
    found = re.fullmatch(_URL, text)
    if not found or not 0 < int(port := found[3] or "2379") < 65536:
        raise ValueError('write a URL, such as "http://192.0.2.5:2379"')
    return f"{found[1]}://{found[2]}:{port}"


def _some_distinct(endpoints: tuple[str, ...]) -> tuple[str, ...]:
    if not 1 <= len(endpoints) <= MAX_ENDPOINTS:
        raise ValueError(f"list from 1 to {MAX_ENDPOINTS} of etcd's client URLs")
    require_distinct(endpoints)
    return endpoints


def _commands(value: object) -> Commands | bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, list) and all(
        isinstance(words, list) and words and all(isinstance(word, str) for word in words)
        for words in value
    ):
        return tuple(map(tuple, value))
    raise ValueError('list whole commands, such as [["/usr/bin/check", "-q"]], or use true')


class Fleet(Section):
    etcd: Annotated[
        OneOrMany[Annotated[str, PlainValidator(_endpoint)]], AfterValidator(_some_distinct)
    ]
    prefix: Annotated[
        str,
        matching(r"[!-~]{1,200}", 'write up to 200 characters and no space, such as "/lbctl"'),
    ] = "/lbctl"
    name: Annotated[
        str | None, matching(NAME_PATTERN, 'use up to 128 letters, digits, "_", ".", ":" and "-"')
    ] = None
    lease: Annotated[float, duration("2s", "5m")] = 10.0
    ca_file: AbsolutePath | None = None
    cert_file: AbsolutePath | None = None
    key_file: AbsolutePath | None = None
    user: Annotated[str | None, matching(r".{1,256}", "name a user of etcd")] = None
    password: Annotated[str | None, matching(r".{1,1024}", "use 1 to 1024 characters")] = Field(
        default=None, repr=False
    )
    password_file: AbsolutePath | None = None
    allow_commands: Annotated[Commands | bool, PlainValidator(_commands)] = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.password and self.password_file:
            raise ValueError("give password or password_file, not both")
        if bool(self.user) != bool(self.password or self.password_file):
            raise ValueError("give user together with password or password_file")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        if (self.ca_file or self.cert_file) and any(u.startswith("http:") for u in self.etcd):
            raise ValueError('with ca_file or cert_file, begin every URL with "https://"')
        return self

    @property
    def root(self) -> str:
        """Every key begins with this. Its last part is the version of their layout."""
        return self.prefix.rstrip("/") + "/v1/"

    def allows(self, command: tuple[str, ...]) -> bool:
        allowed = self.allow_commands
        return allowed if isinstance(allowed, bool) else command in allowed

"""The entries of `node.filters`: operators' own XDP programs."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from lbctl.config.values import AbsolutePath, OneOrMany, Section, matching

MAX_FILTERS = 16

CompilerFlag = Annotated[str, matching(r"[^\0\n]{1,1000}", 'write a flag, such as "-DPORT=53"')]


class Filter(Section):
    object: AbsolutePath | None = None
    source: AbsolutePath | None = None
    program: Annotated[str | None, matching(r"[A-Za-z_]\w{0,127}", "name a C function")] = None
    cflags: OneOrMany[CompilerFlag] = ()
    name: Annotated[
        str | None, matching(r"[A-Za-z0-9_-]{1,64}", "use up to 64 letters, digits, - and _")
    ] = None

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_path(cls, data: Any) -> Any:
        if not isinstance(data, str):
            return data
        if not re.fullmatch(r"/[^\0\n]{1,1000}", data):
            raise ValueError('write a path that starts with "/"')
        return {"source" if data.endswith(".c") else "object": data}

    @model_validator(mode="after")
    def _require_one_file(self) -> Self:
        if bool(self.object) == bool(self.source):
            raise ValueError("give either object, a compiled file, or source, a C file")
        if self.object and self.cflags:
            raise ValueError("an object is compiled already; remove cflags")
        return self

    @property
    def kind(self) -> Literal["object", "source"]:
        return "object" if self.object else "source"

    @property
    def path(self) -> str:
        return self.object or self.source or ""

    @property
    def label(self) -> str:
        """Its name, which unless given is the file's, up to the first dot."""
        stem = PurePath(self.path).name.partition(".")[0]
        return self.name or re.sub(r"[^A-Za-z0-9_-]", "_", stem)[:64] or "filter"


def _few_and_distinct(filters: tuple[Filter, ...]) -> tuple[Filter, ...]:
    if len(filters) > MAX_FILTERS:
        raise ValueError(f"list at most {MAX_FILTERS} filters")
    labels = [each.label for each in filters]
    if repeated := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(f'two filters are called {repeated}; give one its own name = "..."')
    return filters


Filters = Annotated[OneOrMany[Filter], AfterValidator(_few_and_distinct)]

"""Where the services come from: the file, or with `[fleet]` a source that balancers share."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Generic, Literal, Protocol, TypeVar

from lbctl.api.types import Outcome
from lbctl.config.edits import Editor
from lbctl.config.schema import Config
from lbctl.control.changes import Changes
from lbctl.control.file_source import FileSource
from lbctl.control.terms import Terms

Ending = Literal["restart", "stop", "leave"]  # the daemon's two ends, or the source's own


class ServiceSource(Protocol):
    """Stores the services, and makes each new version live through `Changes`, in turn."""

    async def first(self) -> Config | None:
        """What to start with, unless that is the file."""

    def current(self, written: Config) -> Config:
        """What to run once the file says `written`. Raises LbctlError to refuse the reload."""

    async def edit(self, operation: Callable[[Editor], None], terms: Terms, whole: bool) -> Outcome:
        """`whole` says that the result owes nothing to the services before it."""

    async def watch(self) -> None:
        """Starts following others' edits. It is called again after each reload."""

    def warnings(self) -> Iterator[str]: ...

    async def close(self, ending: Ending) -> None: ...


Shared = TypeVar("Shared", bound=ServiceSource)


class Sources(Generic[Shared]):
    """Owns the choice of source, which each reload makes again."""

    def __init__(
        self, changes: Changes, file: FileSource, open_shared: Callable[[], Shared]
    ) -> None:
        self._changes, self._file, self._open_shared = changes, file, open_shared
        self._shared = open_shared() if file.written.fleet else None

    @property
    def shared(self) -> Shared | None:
        return self._shared

    @property
    def active(self) -> ServiceSource:
        return self._shared or self._file

    async def reload(self, terms: Terms) -> Outcome:
        return await self._changes.in_turn(
            self._then_choose(lambda: self._file.reload(terms, self.active.current))
        )

    async def rewrite(self, rewrite: Callable[[str], str], terms: Terms) -> Outcome:
        return await self._changes.in_turn(
            self._then_choose(lambda: self._file.rewrite(rewrite, terms))
        )

    async def _then_choose(self, change: Callable[[], Awaitable[Outcome]]) -> Outcome:
        outcome, shared = await change(), self._shared
        self._shared = (shared or self._open_shared()) if self._file.written.fleet else None
        if shared and not self._shared:
            await shared.close("leave")
        await self.active.watch()
        return outcome

"""Reads a streamed answer as lines. aiohttp's own reader takes quadratic time on a long one."""

from collections.abc import AsyncGenerator, Callable

import aiohttp


async def lines(
    body: aiohttp.StreamReader, most: int, too_long: Callable[[], Exception]
) -> AsyncGenerator[bytes]:
    begun = bytearray()
    async for data in body.iter_any():
        *ends, rest = data.split(b"\n")
        for last in ends:
            yield bytes(begun + last)
            begun.clear()
        begun += rest
        if len(begun) > most:
            raise too_long()
    if begun:
        yield bytes(begun)


async def whole(body: aiohttp.StreamReader, most: int, too_long: Callable[[], Exception]) -> bytes:
    content = bytearray()
    async for line in lines(body, most, too_long):
        content += line + b"\n"
        if len(content) > most:
            raise too_long()
    return bytes(content)

"""The command for a table of benchmarks, each of which gets a site of its own."""

import json
from collections.abc import Callable, Mapping

import click

from lbctl.lab.site import Site


def command(
    benchmarks: Mapping[str, Callable[[Site], Mapping[str, float]]], summary: str | None
) -> click.Command:
    @click.command(help=summary)
    @click.argument("names", nargs=-1, type=click.Choice(list(benchmarks)))
    def main(names: tuple[str, ...]) -> None:
        for name in names or benchmarks:
            with Site() as site:
                figures = {key: round(value, 2) for key, value in benchmarks[name](site).items()}
            click.echo(json.dumps({"benchmark": name, **figures}))

    return main

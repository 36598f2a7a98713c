"""The command that tests the path and names the broken step."""

import click

from lbctl.cli.options import daemon


@click.command()
def doctor() -> None:
    """Test the path step by step, and name what is broken and its cure."""
    for warning in daemon().status(brief=True)["warnings"]:
        click.echo(warning)

"""The command line. It holds no logic of its own, and imports only what a command needs."""

import os
import sys

from lbctl.errors import LbctlError


def main() -> None:
    try:
        # Scripts and monitors poll `status`, and importing click would double its time.
        if (arguments := sys.argv[1:]) and _is_plain_status(arguments):
            from lbctl.cli import connection, overview

            path = arguments[1] if len(arguments) > 2 else None
            overview.show_status(connection.client(path), as_json="--json" in arguments)
        else:
            from lbctl.cli.root import lbctl

            lbctl(prog_name="lbctl")
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except LbctlError as error:
        sys.exit("\n".join(f"lbctl: {line}" for line in str(error).splitlines()))
    except OSError as error:
        sys.exit(
            f"lbctl: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}"
        )


def _is_plain_status(arguments: list[str]) -> bool:
    rest = arguments[2:] if arguments[0] in ("-c", "--config") else arguments
    return rest in (["status"], ["status", "--json"])

"""The command line. It holds no logic of its own, and imports only what a command needs."""

import os
import sys

from lbctl.cli.root import lbctl
from lbctl.errors import LbctlError


def main() -> None:
    try:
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

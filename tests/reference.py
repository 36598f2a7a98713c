"""Prints docs/commands.md from the commands themselves."""

import click

from lbctl.cli.root import lbctl

HEAD = """\
# Commands

`make format` writes this page from the commands' own help. Every command that talks to the daemon
or reads the configuration also takes `-c FILE`, before or after its name; the default is
`$LBCTL_CONFIG`, or `/etc/lbctl/lbctl.toml`. A command that fails changes nothing, gives the cause
on standard error and exits non-zero.
"""


def sections(command, name, parent=None):
    context = click.Context(command, parent, info_name=name)
    is_group = isinstance(command, click.Group)
    if not is_group or command.invoke_without_command:
        yield section(command, context)
    for child in command.list_commands(context) if is_group else ():
        yield from sections(command.get_command(context, child), child, context)


def section(command, context):
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    paragraphs = "\n".join(line.strip() for line in command.help.strip().splitlines())
    options = [
        p.get_help_record(context)
        for p in command.params
        if isinstance(p, click.Option) and p.name != "config"
    ]
    rows = [f"| `{flags}` | {text} |" for flags, text in map(escaped, filter(None, options))]
    table = "\n| Option | Meaning |\n|---|---|\n" + "\n".join(rows) + "\n" if rows else ""
    return f"\n## {context.command_path}\n\n`{usage}`\n\n{paragraphs}\n{table}"


def escaped(cells):
    return [cell.replace("|", "\\|") for cell in cells]


def page():
    return HEAD + "".join(sections(lbctl, "lbctl"))


if __name__ == "__main__":
    print(page(), end="")

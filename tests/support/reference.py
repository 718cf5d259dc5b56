"""Prints docs/reference.md, from the commands' own help."""

import click

from msprof_cli.cli.main import main

HEAD = "# Command reference\n\nThe `--help` of every command. `make reference` writes this page.\n"


def sections(command, name, parent=None):
    context = command.context_class(command, parent, name, terminal_width=100, **command.context_settings)
    yield f"## `{context.command_path}`\n\n```text\n{command.get_help(context)}\n```\n"
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from sections(command.get_command(context, child), child, context)


def reference():
    return "\n".join([HEAD, *sections(main, "msprof-cli")])


if __name__ == "__main__":
    print(reference(), end="")

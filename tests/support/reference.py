"""Prints docs/reference.md, from the commands' own help. An option that several commands share stands once."""

from collections import Counter
from copy import copy
from textwrap import fill

import click

from msprof_cli.cli.main import main

HEAD = "# Command reference\n\nThis is the `--help` of every command. `make reference` writes the page.\n"
WIDTH = 100


def contexts(command, name, parent=None):
    context = command.context_class(command, parent, name, terminal_width=WIDTH, **command.context_settings)
    yield context
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from contexts(command.get_command(context, child), child, context)


def records(context):
    """Each option's form and help."""
    listed = {option: option.get_help_record(context) for option in context.command.get_params(context)}
    return {option: record for option, record in listed.items() if record and isinstance(option, click.Option)}


def shared_records(commands):
    """Where a name has several meanings, only the commonest is shared."""
    uses = Counter((option.opts[-1], record) for context in commands for option, record in records(context).items())
    commonest = {name: record for (name, record), count in reversed(uses.most_common()) if count > 1}
    return [record for name, record in uses if commonest.get(name) == record]


def shared_section(shared):
    formatter = click.HelpFormatter(width=WIDTH)
    formatter.write_dl(shared)
    return f"## Shared options\n\nEach command lists those that it takes.\n\n```text\n{formatter.getvalue()}```\n"


def section(context, shared):
    taken = [option for option, record in records(context).items() if record in shared]
    command = copy(context.command)
    command.params = [option for option in command.params if option not in taken]
    command.add_help_option = False
    text = f"## `{context.command_path}`\n\n```text\n{command.get_help(context)}\n```\n"
    names = ", ".join(f"`{max(option.opts, key=len)}`" for option in taken if "--help" not in option.opts)
    if names:
        text += "\n" + fill(f"[Shared options](#shared-options): {names}.", 120, break_on_hyphens=False) + "\n"
    return text


def reference():
    commands = list(contexts(main, "msprof-cli"))
    shared = shared_records(commands)
    first, *others = (section(context, shared) for context in commands)
    return "\n".join([HEAD, first, shared_section(shared), *others])


if __name__ == "__main__":
    print(reference(), end="")

import sys
from pathlib import Path

import click

from .cases import CASES, Settings


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--peer", type=click.Path(exists=True, path_type=Path), help="The msprof-analyze program.")
@click.option("--release", type=click.Path(exists=True, path_type=Path), help="Where the last release is installed.")
@click.option("--rounds", default=3, help="Runs of each command; the slowest cases have fewer.")
def main(names: tuple[str, ...], peer: Path | None, release: Path | None, rounds: int) -> None:
    """Run the named cases, or all. Exit 1 if a result is wrong or a target is missed."""
    missed = 0
    for name in names or CASES:
        print(name, flush=True)
        for what, value, least, most in CASES[name](Settings(peer, release, rounds)):
            missed += not (met := least <= value <= most)
            bound = f"at least {least:g}" if least else f"at most {most:g}"
            figure = "" if isinstance(value, bool) else f": {value:.2f} ({bound})"
            print(f"  {'met' if met else 'MISSED'}  {what}{figure}", flush=True)
    sys.exit(bool(missed))


main()

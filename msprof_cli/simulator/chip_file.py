"""Reading and writing chip files."""

import difflib
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from msprof_cli.errors import InputError, UsageError
from msprof_cli.readers.files import read_toml
from msprof_cli.simulator.chip import BOUNDS, DEFAULTS, FAMILIES, KERNEL_FAMILIES, PARENTS, SECTIONS, Chip, Figure
from msprof_cli.simulator.cost.residuals import Correction, Floats, Spread

VERSION = 2
_FOLDER = Path(__file__).with_name("chips")
_ALIASES = {"910c": "a3", "910_93": "a3"}
# These bounds are far beyond what a fit writes. They keep a damaged file from giving slow or infinite estimates.
_MOST_SCALES, _MOST_POINTS = 32, 5000
_LEAST_SIZE, _LARGEST_NUMBER, _LARGEST_WIDTH = 1e-3, 1e30, 1e6
_TOP_KEYS = "version", "name", "family", "base", "borrows", "sources", "correction", "spread"
_SPREADS = (*KERNEL_FAMILIES, "all_reduce", "transport")
_REMEDY = "Correct the chip file; docs/simulate.md describes its format."


def shipped_chips() -> list[str]:
    """Files whose names start with an underscore hold what several chips share."""
    return sorted(path.stem for path in _FOLDER.rglob("[!_]*.toml"))


def _find_shipped(name: str) -> Path | None:
    wanted = name.strip().lower().removeprefix("ascend").strip()
    paths = {path.stem.lower(): path for path in _FOLDER.rglob("*.toml")}
    return paths.get(_ALIASES.get(wanted, wanted))


def load_chip(chip: str | Path) -> Chip:
    """A shipped chip by its name, or a chip file by its path."""
    path, shipped = Path(chip), _find_shipped(str(chip))
    if shipped and not shipped.name.startswith("_"):
        path = shipped
    elif not (path.suffix or len(path.parts) > 1 or path.is_file()):
        raise UsageError(f"There is no chip {str(chip)!r}. Give one of {', '.join(shipped_chips())}, or a chip file.")
    return _ChipFile(path).chip()


class _ChipFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def fault(self, cause: str) -> InputError:
        return InputError(self.path, cause, _REMEDY)

    def table(self, value: object, where: str, keys: Collection[str] | None = None) -> dict[str, Any]:
        """A table with its keys in lower case."""
        if not isinstance(value, dict):
            raise self.fault(f"{where} must be a table")
        lowered = {key.strip().lower(): item for key, item in value.items()}
        if len(lowered) < len(value):
            raise self.fault(f"{where} has two keys that differ only in letter case")
        for key in lowered:
            if keys is not None and key not in keys:
                close = difflib.get_close_matches(key, keys, n=2)
                hint = f"did you mean {' or '.join(map(repr, close))}?" if close else f"it takes {', '.join(keys)}"
                raise self.fault(f"{where} has the unknown key {key!r} ({hint})")
        return lowered

    def text(self, value: object, where: str) -> str:
        if not isinstance(value, str) or not value.strip():
            raise self.fault(f"{where} must be text in quotes")
        return value.strip()

    def chip(self) -> Chip:
        raw = read_toml(self.path)
        self.check_version(self.table(raw, "the file").get("version"))
        top = self.table(raw, "the file", [*_TOP_KEYS, *SECTIONS])
        base = self.base(top["base"]) if "base" in top else Chip("", "", {}, self.path)
        family = self.text(top["family"], "family").upper() if "family" in top else base.family
        if family not in FAMILIES:
            raise self.fault(f"it needs a `base` chip, or a `family` that is one of {', '.join(FAMILIES)}")
        sources = self.table(top.get("sources", {}), "[sources]")
        figures = {
            f"{section}.{key}": self.figure(f"{section}.{key}", entry, sources)
            for section, keys in SECTIONS.items()
            for key, entry in self.table(top.get(section, {}), f"[{section}]", keys).items()
        }
        corrections = self.table(top.get("correction", {}), "[correction]")
        spreads = self.table(top.get("spread", {}), "[spread]", _SPREADS)
        if "borrows" in top:
            base = _borrow_kernel_figures(base, self.base(top["borrows"]))
        base = _drop_sections(base, _replaced_sections(figures))
        return Chip(
            self.text(top.get("name", self.path.stem), "name"),
            family,
            {**base.figures, **figures},
            self.path,
            {kind: self.correction(kind, entry) for kind, entry in corrections.items()},
            {**base.spreads, **{name: self.spread(name, entry) for name, entry in spreads.items()}},
        )

    def check_version(self, version: object) -> None:
        if type(version) is int and version > VERSION:
            cause = f"it is a version {version} chip file, and this release reads up to version {VERSION}"
            raise InputError(self.path, cause, "Upgrade msprof-cli.")
        if type(version) is not int or version < 1:
            raise self.fault(f"it must start with `version = {VERSION}`")

    def base(self, name: object) -> Chip:
        path = _find_shipped(self.text(name, "base"))
        if path is None:
            raise self.fault(f"base is {name!r}, which is not one of {', '.join(shipped_chips())}")
        return _ChipFile(path).chip()

    def figure(self, name: str, entry: object, sources: dict[str, Any]) -> Figure:
        parts = self.table(entry, name, ["value", "source"]) if isinstance(entry, dict) else {"value": entry}
        value = parts.get("value")
        least, most, whole, _ = BOUNDS[name]
        if not isinstance(value, int | float) or isinstance(value, bool):
            raise self.fault(f"{name} must be a number, without quotes or a unit, but is {value!r}")
        if not least <= value <= most or (whole and value % 1):
            kind = "whole number" if whole else "number"
            raise self.fault(f"{name} must be a {kind} from {least:g} to {most:,.10g}, but is {value}")
        source = self.text(parts.get("source", self.path.name), f"the source of {name}")
        return Figure(float(value), self.text(sources.get(source.lower(), source), f"sources.{source}"))

    def correction(self, kind: str, entry: object) -> Correction:
        parts = self.table(entry, f"correction {kind!r}", ["scales", "points"])
        try:
            scales, points = (np.array(parts.get(key), dtype=float) for key in ("scales", "points"))
            if _is_sound(scales, _MOST_SCALES) and _is_sound(points, _MOST_POINTS):
                return Correction(scales, points)
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.fault(
            f"correction {kind!r} needs up to {_MOST_SCALES} scales and {_MOST_POINTS:,} points as `simulate fit` "
            "writes them: rows of four numbers, the first three positive"
        )

    def spread(self, name: str, entry: object) -> Spread:
        parts = self.table(entry, f"spread {name!r}", Spread._fields)
        try:
            widths = np.array([parts["width"], parts["short_us"]], float)
            ends = np.array([parts["least"], parts["most"]], float)
            is_sound = widths.shape == (2,) and ((widths >= 0) & (widths < _LARGEST_WIDTH)).all() and _is_sound(ends, 2)
            if is_sound and (ends > 0).all() and isinstance(parts["types"], list):
                (width, short_us), (least, most) = widths.tolist(), ends.tolist()
                return Spread(width, short_us, tuple(map(str, parts["types"])), tuple(least), tuple(most))
        except (KeyError, TypeError, ValueError, OverflowError):
            pass
        raise self.fault(f"spread {name!r} needs {', '.join(Spread._fields)} as `simulate fit` writes them")


def _borrow_kernel_figures(chip: Chip, lender: Chip) -> Chip:
    """The lender's figures count as assumptions."""
    lent = {name: figure.value for name, figure in lender.figures.items() if name.split(".")[0] in KERNEL_FAMILIES}
    return _drop_sections(chip, KERNEL_FAMILIES).with_figures(lent, f"Assumed equal to the {lender.name}'s")


def _replaced_sections(figures: Collection[str]) -> set[str]:
    """A section that a file gives in full stands alone, with those under it: a base's later figures cannot move it."""
    lacking = {name.split(".")[0] for name in BOUNDS if name not in figures and name not in DEFAULTS}
    full = SECTIONS.keys() - lacking
    under = {**PARENTS, "all_reduce": "collective"}
    return full | {section for section, parent in under.items() if parent in full}


def _drop_sections(chip: Chip, sections: Collection[str]) -> Chip:
    figures = {name: figure for name, figure in chip.figures.items() if name.split(".")[0] not in sections}
    spreads = {name: spread for name, spread in chip.spreads.items() if name not in sections}
    return replace(chip, figures=figures, spreads=spreads)


def _is_sound(rows: Floats, most: int) -> bool:
    if rows.shape[1:] != (4,) or len(rows) > most:
        return False
    return bool((abs(rows) < _LARGEST_NUMBER).all() and (rows[:, :3] > _LEAST_SIZE).all())


def _quote(text: str) -> str:
    return json.dumps("".join(letter if letter.isprintable() else " " for letter in text), ensure_ascii=False)


def render_chip(chip: Chip) -> str:
    """A chip file that stands alone, so that later changes to the shipped chips do not move it."""
    texts = dict.fromkeys(figure.source for figure in chip.figures.values())
    sources = {text: f"s{number}" for number, text in enumerate(texts, 1)}
    lines = [f"version = {VERSION}", f"name = {_quote(chip.name)}", f"family = {_quote(chip.family)}"]
    lines += ["", "[sources]", *(f"{key} = {_quote(text)}" for text, key in sources.items())]
    for section, keys in SECTIONS.items():
        present = {key: chip.figures[f"{section}.{key}"] for key in keys if f"{section}.{key}" in chip.figures}
        if present:
            lines += ["", f"[{section}]"]
        for key, (value, source) in present.items():
            lines.append(f'{key} = {{ value = {value:.7g}, source = "{sources[source]}" }}')
    for name, spread in chip.spreads.items():
        lines += ["", f"[spread.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in spread._asdict().items())]
    for kind, correction in chip.corrections.items():
        lines += ["", f"[correction.{_quote(kind)}]"]
        for key, rows in (("scales", correction.scales), ("points", correction.points)):
            lines += [f"{key} = [", *(f"  [{', '.join(f'{number:.9g}' for number in row)}]," for row in rows), "]"]
    return "\n".join(lines) + "\n"

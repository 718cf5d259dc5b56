"""Ways to damage a file in place: as bytes, or within the syntax of its format so that readers get further."""

import gzip
import json
import pickle
import re
import sqlite3
from contextlib import closing, suppress

_NUMBERS = [0, 1, -1, 7, 2**31, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63), 0.5, 1e300]
_VALUES = [*_NUMBERS, None, "", "x", "12", "中\0", "(no module)", "a/b", "nn.Module: ", "ProfilerStep#1"]
_JSON_VALUES = [*_VALUES, 10**30, True, [], {}, [[]], [None], {"a": 1}, float("nan"), "\ud800"]
_WORDS = [*map(str, _NUMBERS), "", "x", "N/A", "nan", "1,5", "1E+15", '"', "[", "[]", "{}", "true", "\0", "9" * 40]
_PACKED = (".zip", ".tar", ".columns", ".summary")


def mutate(path, rng):
    data = path.read_bytes()
    if rng.random() < 0.2 or path.suffix in _PACKED:
        path.write_bytes(_bytes(data, rng))
    elif data.startswith(b"SQLite"):
        _database(path, rng)
    elif data.startswith(b"\x80"):
        path.write_bytes(pickle.dumps(_tree(pickle.loads(data), rng)))
    elif ".json" in path.suffixes:
        loaded = json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)
        path.write_text(json.dumps(_tree(loaded, rng)))
    else:
        path.write_bytes(_text(data.decode(), rng).encode())


def _bytes(data, rng):
    at, length = rng.randrange(len(data)), rng.choice([1, 1, 4, 64, 4096])
    before, after = data[:at], data[at + length :]
    noise = rng.randbytes(length)
    choices = (
        before,
        before + after,
        before + noise + after,
        before + bytes(length) + after,
        data[: at + length] + data[at:],
    )
    return rng.choice([*choices, gzip.compress(data, 1)[:at]])


def _text(text, rng):
    for _ in range(rng.choice([1, 1, 3])):
        lines, words = text.splitlines(keepends=True), list(re.finditer(r"[\w.]+|\S", text))
        line, word = rng.randrange(len(lines)), rng.choice(words)
        replaced = text[: word.start()] + rng.choice(_WORDS) + text[word.end() :]
        dropped, doubled = lines[:line] + lines[line + 1 :], lines[: line + 1] + lines[line:]
        text = rng.choice([replaced] * 4 + ["".join(dropped), "".join(doubled)])
    return text


def _places(node):
    """Each container and key in some JSON."""
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


def _tree(root, rng):
    for _ in range(rng.choice([1, 1, 3])):
        places = list(_places(root)) or [([0], 0)]
        # Choosing a key first gives a rare field the same chance as a common one.
        wanted = rng.choice(sorted({key if isinstance(key, str) else "" for _, key in places}))
        alike = [(node, key) for node, key in places if key == wanted or (not wanted and isinstance(key, int))]
        value, how = rng.choice(_JSON_VALUES), rng.random()
        for node, key in alike if wanted and rng.random() < 0.3 else [rng.choice(alike)]:
            if how < 0.2:
                # A pickle can hold one dict in several places.
                node.pop(key, None) if isinstance(node, dict) else node.pop(key)
            elif how < 0.3 and isinstance(node, list):
                node.append(node[key])
            else:
                node[key] = json.loads(json.dumps(value))
    return root


def _database(path, rng):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = OFF")
        for _ in range(rng.choice([1, 1, 3])):
            table = rng.choice(database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall())[0]
            columns = [f'"{name}"' for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", [table])]
            column, other, share = rng.choice(columns), rng.choice(columns), rng.choice([1, 2, 7, 50])
            some = f"WHERE rowid % {share} = {rng.randrange(share)}"
            statement = rng.choice(
                [
                    *[f"UPDATE {table} SET {column} = :value {some}"] * 5,
                    f"UPDATE {table} SET {column} = NULL {some}",
                    f"UPDATE {table} SET {column} = {other} {some}",
                    f"UPDATE {table} SET {column} = -{column} {some}",
                    f"DELETE FROM {table} {some}",
                    f"INSERT INTO {table} SELECT * FROM {table} {some}",
                    f"ALTER TABLE {table} RENAME {column} TO renamed",
                    f"DROP TABLE {table}",
                ]
            )
            with suppress(sqlite3.Error):  # A constraint may forbid it.
                database.execute(statement, {"value": rng.choice([*_VALUES, b"\xff\xfe"])})

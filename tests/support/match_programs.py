"""Random programs of blocking calls, faults to plant in them, and the dumps that running them leaves."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from support.match import call, entry, group, op, tensor, write_msprobe, write_recorder


@dataclass(frozen=True)
class Action:
    """One call of a program, as one rank makes it."""

    api: str
    members: tuple
    line: int
    shape: tuple
    dtype: str = "float32"
    address: int | None = None
    """The root, or the peer."""
    reduce_op: str = "SUM"
    poisons: bool = False


def random_program(rng, *, messages=True):
    """One step of a tensor- and data-parallel job: each rank's actions."""
    width, height = rng.choice([(2, 2), (2, 3), (3, 2), (4, 2), (3, 3)])
    world = tuple(range(width * height))
    layouts = [
        [world],
        [world[start : start + width] for start in range(0, len(world), width)],
        [world[start::width] for start in range(width)],
    ]
    program = {rank: [] for rank in world}
    for line in range(1, rng.randint(5, 10)):
        api = rng.choice(
            ["all_reduce", "all_reduce", "broadcast", "reduce", "all_gather_into_tensor"] + ["send"] * messages
        )
        shape, place = rng.choice([(2, 4), (2, 4), (3, 5)]), rng.randrange(2)
        for members in rng.choice(layouts[api == "send" :]):
            if api == "send":
                sender, receiver = members[place], members[1 - place]
                program[sender].append(Action("send", world, line, shape, address=receiver))
                program[receiver].append(Action("recv", world, 100 + line, shape, address=sender))
                continue
            root = members[place] if api in ("broadcast", "reduce") else None
            for rank in members:
                program[rank].append(Action(api, members, line, shape, address=root))
    for actions in program.values():
        actions.append(Action("all_reduce", world, 99, (1,)))
    return program


FAULTS = ("skip", "swap", "extra", "die", "shape", "dtype", "root", "reduce_op", "group", "nan")


def _order_matters(first, second):
    """Calls with different partners pair the same in any order, and so do two messages on one queue."""
    messages = [action for action in (first, second) if action.api in ("send", "recv")]
    if messages:
        return len(messages) == 1 and all(messages[0].address in action.members for action in (first, second))
    return len({*first.members} & {*second.members}) > 1


def plant(rng, actions, fault):
    """The actions with one fault, or None if they have no place for it."""
    fits = {
        "swap": lambda n, action: n + 1 < len(actions) and _order_matters(action, actions[n + 1]),
        "root": lambda n, action: action.api in ("broadcast", "reduce"),
        "reduce_op": lambda n, action: action.api in ("all_reduce", "reduce"),
        "group": lambda n, action: action.members != actions[-1].members,
        "nan": lambda n, action: action.api == "all_reduce",
    }.get(fault, lambda n, action: True)
    places = [n for n, action in enumerate(actions) if fits(n, action)]
    if not places:
        return None
    at = rng.choice(places)
    action = actions[at]
    other_root = next(rank for rank in action.members if rank != action.address)
    changed = {
        "skip": [],
        "swap": actions[at : at + 2][::-1],
        "extra": [Action("all_reduce", action.members, 50, (7,)), action],
        "die": [None],
        "shape": [replace(action, shape=(*action.shape, 1))],
        "dtype": [replace(action, dtype="int32")],
        "root": [replace(action, address=other_root)],
        "reduce_op": [replace(action, reduce_op="MAX")],
        "group": [replace(action, members=actions[-1].members)],
        "nan": [replace(action, poisons=True)],
    }[fault]
    return [*actions[:at], *changed, *actions[at + 1 + (fault == "swap") :]]


def run_program(folder, steps, *, lines=True, keep=None):
    """Run each step's actions with blocking calls, as far as they get, and write `msprobe` and `recorder` dumps.

    Returns the exchanges that took place, as `exchanges` gives them. An action of None kills its rank.
    The recorder's dumps have frames if `lines` is set, and hold only the last `keep` calls.
    """
    todo = {
        rank: [(step, action) for step, program in enumerate(steps) for action in program[rank]] for rank in steps[0]
    }
    done = {rank: defaultdict(list) for rank in todo}
    values = {rank: rank + 1.0 for rank in todo}
    met, made = [], {rank: [] for rank in todo}
    while ready := _ready({rank: queue[0][1] for rank, queue in todo.items() if queue and queue[0][1]}):
        calls = {rank: todo[rank].pop(0) for rank in ready}
        for rank, (step, action) in calls.items():
            if action.poisons:
                done[rank][step].append(op("Torch.log", tensor(-1), tensor(math.nan, action.shape)))
                values[rank] = math.nan
        sent = {rank: values[rank] for rank in ready}
        met.append([])
        for rank, (step, action) in calls.items():
            values[rank] = (
                sent[action.address] if action.api in ("recv", "broadcast") else sum(sent.values()) / len(sent)
            )
            values[rank] = sent[rank] if action.api == "send" else values[rank]
            count = sum(api == f"Distributed.{action.api}" for api, _, _ in done[rank][step])
            met[-1].append((step, rank, f"Distributed.{action.api}.{count}.forward"))
            done[rank][step].append(_record(action, sent[rank], values[rank]))
            made[rank].append(action)
    for rank, queue in todo.items():
        for step, action in queue[:1]:
            done[rank][step] = [*done[rank][step], _record(action, values[rank], None)] if action else []
            made[rank].append(action)
        for step, records in done[rank].items():
            write_msprobe(folder / "msprobe", {rank: records}, step)
    _write_gloo(folder / "recorder", made, lines, keep)
    return sorted(map(sorted, met))


def _write_gloo(folder, made, lines, keep):
    """As gloo does: no messages, no members, every call retired, and no file of a rank that died."""
    everyone = {action.members for actions in made.values() for action in actions if action}
    names = {members: str(n) for n, members in enumerate(sorted(everyone | {tuple(made)}, key=len, reverse=True))}
    logs = {}
    for rank, actions in made.items():
        if None not in actions:
            counts, logs[rank] = Counter(), []
            for action in (action for action in actions if action.api not in ("send", "recv")):
                counts[on := names[action.members]] += 1
                looks = {"shape": action.shape, "dtype": action.dtype, "line": lines and action.line}
                logs[rank].append(entry(f"gloo:{action.api}", on, counts[on], retired=True, **looks))
    for rank, log in logs.items():
        dropped = max(len(log) - keep, 0) if keep else 0
        write_recorder(folder, {rank: log[dropped:]}, {}, dropped)


def _ready(heads):
    """The ranks of one exchange that can go ahead."""
    for rank, action in heads.items():
        if action.api == "send":
            other = heads.get(action.address)
            if other and (other.api, other.address) == ("recv", rank):
                return [rank, action.address]
        elif action.api != "recv":
            wire = action.api, action.members, action.address
            others = [heads.get(member) for member in action.members]
            if all(other and (other.api, other.members, other.address) == wire for other in others):
                return list(action.members)
    return None


def _record(action, before, after):
    sent = tensor(before, action.shape, action.dtype)
    options = {"hung": after is None, "line": action.line, "got": tensor(after or 0, action.shape, action.dtype)}
    if action.api in ("send", "recv"):
        return call(action.api, sent if action.api == "send" else None, action.address, **options)
    options["group"] = group(*action.members)
    if action.api == "all_gather_into_tensor":
        return call(action.api, None, sent, **options)
    if action.api != "broadcast":
        options["op"] = f"RedOpType.{action.reduce_op}"
    return call(action.api, sent, *([] if action.address is None else [action.address]), **options)

"""What each host range means: a module, a step, an op, or nothing to us. Each distinct label is looked at once."""

import re
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Ints, Mask, code_type, group
from msprof_cli.notices import Notice, notice
from msprof_cli.trace.model import UNNAMED_DOMAIN, Origin, Ranges

PREFILL, DECODE, MIXED = LABELLED_KINDS = "prefill", "decode", "mixed"

# Requests, and in brackets their tokens or more figures. The detailed form begins with all the step's tokens.
_VLLM = re.compile(r"execute_(?:(\d{1,9})_)?context_(\d+)\((\d{1,9})?.*?\)_generation_(\d+)\((\d{1,9})?.*")
_OLD_VLLM = re.compile(r"execute_new_(\d+)_cached_(\d+)")
_SGLANG = re.compile(r"step\[([A-Z_0-9]+)\b(.*)\]|(prefill|decode)\[(.*)\]")
_SGLANG_KINDS = {"extend": PREFILL, "prefill": PREFILL, "split_prefill": PREFILL, "mixed": MIXED, "idle": ""}


class StepLabel(NamedTuple):
    kind: str
    """Empty for a step with no requests."""
    tokens: int | None = None


def step_label(label: str) -> StepLabel | None:
    if found := _VLLM.fullmatch(label):
        total, prompts, prompt_tokens, generations, generated_tokens = found.groups()
        tokens = int(total or 0) or int(prompt_tokens or 0) + int(generated_tokens or 0)
        return StepLabel(_kind(prompts, generations), tokens or None)
    if found := _OLD_VLLM.fullmatch(label):
        return StepLabel(_kind(*found.groups()))
    if found := _SGLANG.fullmatch(label):
        mode, figures = (found[1] or found[3]).lower(), found[2] or found[4] or ""
        size = re.search(r"\btoks?=(\d{1,9})", figures) or re.search(r"\bbs=(\d{1,9})", figures)
        # The other modes are those of speculative decoding.
        return StepLabel(_SGLANG_KINDS.get(mode, DECODE), int(size[1]) if size else None)
    return None


def _kind(prompts: str, generations: str) -> str:
    has_prompts, has_generations = (bool(count.strip("0")) for count in (prompts, generations))
    return MIXED if has_prompts and has_generations else PREFILL if has_prompts else DECODE if has_generations else ""


DEFAULT_DOMAIN = "default"
_MODULE_EVENTS = "nn.Module events"
_DICT_LABELS = "dict labels"
_ENGINE = "autograd::engine::evaluate_function: "
_STEP = re.compile(r"(?:ProfilerStep|step|iter|iteration)[ _#:=-]*(\d{1,9})", re.IGNORECASE)
_NODE = re.compile(r"\w+Backward\d*|torch::autograd::\w+")
_OP = re.compile(r"(?:_\w*|[a-z]\w*)::[\w.]+")
_MODULE_SCOPE = re.compile(r"(?:nn\.)?Module: (.+)", re.DOTALL)
_MODULE_DICT = re.compile(r"""\{\s*["']Module["']\s*:\s*["']([^"']+)""")
_LIBRARY_DOMAIN = re.compile(
    r"nccl|rccl|cu(blas|dnn|fft|file|sparse|solver|tensor|rand|b$)|cccl|thrust|mpi|tensorrt|myelin|uc[xc]|n?v?shmem"
    r"|nixl|dali|python|gil|#",
    re.IGNORECASE,
)
_LIBRARY_LABEL = re.compile(r"nccl[A-Z:]|cublas|cudnn[A-Z]|MPI_|cub::|thrust::|nvte_|FSDP::|\{")
# What `nsys --pytorch=functions-trace` records beside the modules. A user's own `Forward` is in another domain.
_FUNCTIONS_DOMAIN = "PyTorch"
_FUNCTION_LABEL = re.compile(r"Forward$|torch\.")
_COUNTER = re.compile(r"(?<=\S)(?:[ _#-]+\d+|\[\d+\]|(?:(?<=[Ll]ayer)|(?<=[Bb]lock))\d+)$")
_ATTRIBUTE_PATH = re.compile(r"[A-Za-z_]\w*(?:\.\w+|\[\d+\])+")
_INDEX = re.compile(r"(?:^|\.)\d+(?=\.|$)|\[\d+\]")


class Role(IntEnum):
    NONE = 0
    OP = 1
    FRAMEWORK_OP = 2
    """An op of a registered namespace, such as aten::linear, rather than a scope or a backend's own call."""
    NODE = 3
    """An autograd node, such as AddmmBackward0."""
    ENGINE = 4
    """The autograd engine's wrapper around a node and its hooks."""
    MODULE = 5
    STEP = 6
    STEP_LABEL = 7
    """A server's own range around a step."""


@dataclass(frozen=True)
class MarkOptions:
    module_pattern: str | None = None
    step_pattern: str | None = None
    domains: tuple[str, ...] = ()


class Meaning(NamedTuple):
    role: Role
    text: str = ""
    """A module's label, an op's name, a step's number, or a labelled step's kind."""
    marker: str = ""
    """The kind of mark, in words."""


@dataclass(frozen=True)
class RangeRoles:
    meanings: list[Meaning]
    meaning: Ints
    """For each range, its place in `meanings`."""
    role: Ints
    other_domains: list[str]
    """MSTX domains, and NVTX domains that the file does not name, with ranges that were not taken as modules."""
    notices: list[Notice]

    def having(self, *roles: Role) -> Mask:
        wanted: Mask = np.isin(np.arange(len(Role)), roles)[self.role]
        return wanted

    def markers(self) -> list[str]:
        return sorted({meaning.marker for meaning in self.meanings if meaning.marker})


def read_marks(ranges: Ranges, options: MarkOptions) -> RangeRoles:
    columns = ranges.label.codes, ranges.origin, ranges.domain.codes
    meaning, first = group(*columns)
    labels, domains = [*ranges.label.texts, ""], [*ranges.domain.texts, DEFAULT_DOMAIN]
    distinct = [
        (labels[label].strip(), Origin(origin), domains[domain])
        for label, origin, domain in zip(*(column[first].tolist() for column in columns), strict=True)
    ]
    options, notices = _applicable(options, distinct)
    meanings = _without_echoes([_meaning(*key, options) for key in distinct], [label for label, _, _ in distinct])
    meanings, hidden = _without_twins(meanings)
    role = np.array([m.role for m in meanings], np.int8)[meaning]
    role[ranges.backward & ((role == Role.OP) | (role == Role.FRAMEWORK_OP))] = Role.NODE
    unused = {
        domain
        for (label, origin, domain), m in zip(distinct, meanings, strict=True)
        if m.role == Role.NONE
        and (origin == Origin.MSTX or (domain.startswith(UNNAMED_DOMAIN) and not _LIBRARY_LABEL.match(label)))
    }
    meaning = meaning.astype(code_type(len(meanings)))
    return RangeRoles(meanings, meaning, role, sorted(unused - {"communication"}), notices + hidden)


def _applicable(options: MarkOptions, distinct: list[tuple[str, Origin, str]]) -> tuple[MarkOptions, list[Notice]]:
    """Without the options that find nothing here. In a comparison they are often meant for the other side."""

    def finds(role: Role, tried: MarkOptions) -> bool:
        return any(_meaning(*key, tried).role == role for key in distinct)

    notices = []
    usual = replace(options, step_pattern=None)
    if options != usual and not finds(Role.STEP, options) and finds(Role.STEP, usual):
        options = usual
        notices.append(notice("step_pattern_unused"))
    usual = replace(options, module_pattern=None, domains=())
    if options != usual and not finds(Role.MODULE, options) and finds(Role.MODULE, usual):
        flags = ["--module-pattern"] * bool(options.module_pattern) + ["--domain"] * bool(options.domains)
        options = usual
        notices.append(notice("module_options_unused", flags=flags))
    return options, notices


def _without_twins(meanings: list[Meaning]) -> tuple[list[Meaning], list[Notice]]:
    """The user's marks win over the profiler's module events. With both, each module would lie inside its own twin."""
    marked = {m.text for m in meanings if m.role == Role.MODULE and m.marker != _MODULE_EVENTS}
    if not marked:
        return meanings, []
    recorded = {m.text for m in meanings if m.marker == _MODULE_EVENTS}
    kept = [m._replace(role=Role.NONE) if m.marker == _MODULE_EVENTS else m for m in meanings]
    hides_most = len(recorded) > 2 * len(marked)
    return kept, [notice("marks_hide_events", marks=len(marked), events=len(recorded))] if hides_most else []


def _without_echoes(meanings: list[Meaning], labels: list[str]) -> list[Meaning]:
    """vLLM follows each call with an empty range that repeats the module, with its outputs if any, and no inputs."""
    pairs = list(zip(meanings, labels, strict=True))
    with_inputs = {m.text for m, label in pairs if m.marker == _DICT_LABELS and "'Inputs':" in label}

    def is_echo(module: str, label: str) -> bool:
        return "'Outputs':" in label or (module in with_inputs and "'Inputs':" not in label)

    return [Meaning(Role.NONE) if m.marker == _DICT_LABELS and is_echo(m.text, label) else m for m, label in pairs]


def _meaning(label: str, origin: Origin, domain: str, options: MarkOptions) -> Meaning:
    if not label:
        return Meaning(Role.NONE)
    if step := re.search(options.step_pattern, label) if options.step_pattern else _STEP.fullmatch(label):
        return Meaning(Role.STEP, (step[1] or "") if step.groups() else "", "step markers")
    if served := step_label(label):
        return Meaning(Role.STEP_LABEL, served.kind, "a server's step labels")
    if module := _as_module(label, origin, domain, options):
        return module
    if label.startswith(_ENGINE):
        return Meaning(Role.ENGINE, label.removeprefix(_ENGINE), "autograd nodes")
    if origin == Origin.OP and _NODE.fullmatch(label):
        return Meaning(Role.NODE, label, "autograd nodes")
    if _OP.fullmatch(label) and not _LIBRARY_LABEL.match(label):
        return Meaning(Role.FRAMEWORK_OP, label, "ops")
    return Meaning(Role.OP, label) if origin == Origin.OP and not _STEP.fullmatch(label) else Meaning(Role.NONE)


def _as_module(label: str, origin: Origin, domain: str, options: MarkOptions) -> Meaning | None:
    in_domain = domain.casefold() in [name.casefold() for name in options.domains]
    if options.domains and not (in_domain and origin in (Origin.NVTX, Origin.MSTX)):
        return None
    if options.module_pattern:
        found = re.search(options.module_pattern, label)
        name = found and ((found[1] if found.groups() else None) or label)
        return Meaning(Role.MODULE, name, "ranges that match --module-pattern") if name else None
    if origin == Origin.MODULE_CALL:
        return Meaning(Role.MODULE, re.sub(r"^nn\.Module: |_\d+$", "", label), _MODULE_EVENTS)
    if found := _MODULE_SCOPE.fullmatch(label):
        return Meaning(Role.MODULE, found[1], "record_function marks")
    if found := _MODULE_DICT.match(label):
        return Meaning(Role.MODULE, found[1], _DICT_LABELS)
    if origin == Origin.MSTX and (in_domain or domain.casefold() == "module"):
        return Meaning(Role.MODULE, label, "MSTX ranges")
    if domain == _FUNCTIONS_DOMAIN and _FUNCTION_LABEL.match(label):
        return None
    is_ours = not (_LIBRARY_DOMAIN.match(domain) or _LIBRARY_LABEL.match(label) or _OP.fullmatch(label))
    if origin == Origin.NVTX and (in_domain or is_ours) and not label.startswith((_ENGINE, "ProfilerStep#")):
        return Meaning(Role.MODULE, label, "NVTX ranges")
    return None


def module_name(label: str, parent_label: str | None) -> str:
    """A module's own name: no counter or layer index, and of an attribute path only what its parent's lacks."""
    if not _ATTRIBUTE_PATH.fullmatch(label):
        return _COUNTER.sub("", label)
    # A module that the layers share, such as a rotary embedding, keeps the first layer's index under every parent.
    label, parent = (_INDEX.sub(".0", text) for text in (label, parent_label or ""))
    if parent and label.startswith(f"{parent}."):
        label = label.removeprefix(parent)
    return _INDEX.sub("", label).lstrip(".") or "(item)"

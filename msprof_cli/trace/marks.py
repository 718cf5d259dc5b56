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

# vLLM counts requests, with their tokens in brackets. Its detailed form begins with all the step's tokens.
_VLLM = re.compile(r"execute_(?:(\d{1,9})_)?context_(\d+)\((\d{1,9})?.*?\)_generation_(\d+)\((\d{1,9})?.*")
_OLD_VLLM = re.compile(r"execute_new_(\d+)_cached_(\d+)")
_SGLANG = re.compile(r"step\[([A-Z_0-9]+)\b(.*)\]|(prefill|decode)\[(.*)\]")
_SGLANG_KINDS = {"extend": PREFILL, "prefill": PREFILL, "split_prefill": PREFILL, "mixed": MIXED, "idle": ""}
_VERIFICATION = "step[TARGET_VERIFY"
_DRAFT = re.compile(r"draft(_extend\w*)?|step\[DRAFT_(?:(EXTEND)|DECODE)\w*\b.*\]")
BEFORE_VERIFYING, AFTER_VERIFYING = "draft", "draft_extend"
_MOST_DIGITS = 9

OWN_RANGES = "the program's own ranges"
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
# `nsys --pytorch=functions-trace` records these beside the modules. A user's own `Forward` is in another domain.
_FUNCTIONS_DOMAIN = "PyTorch"
_FUNCTION_LABEL = re.compile(r"Forward$|torch\.")
_COUNTER = re.compile(r"(?<=\S)(?:[ _#-]+\d+|\[\d+\]|(?:(?<=[Ll]ayer)|(?<=[Bb]lock))\d+)$")
_ATTRIBUTE_PATH = re.compile(r"[A-Za-z_]\w*(?:\.\w+|\[\d+\])+")
_PHASED = re.compile(r"(.*\S) ?\((F|B|W|BW)\)")
_INDEX = re.compile(r"(?:^|\.)\d+(?=\.|$)|\[\d+\]")
# Marks that hide module events with over this many times as many names are likely strays, and get a notice.
_HIDDEN_EVENTS_FACTOR = 2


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
    DRAFT = 8
    """A server's range around a pass of its draft model, in speculative decoding."""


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
    is_backward: bool | None = None
    """What a module's label says of its phase, if anything."""


class _Label(NamedTuple):
    text: str
    origin: Origin
    domain: str


class StepLabel(NamedTuple):
    kind: str
    """It is empty for a step with no requests."""
    tokens: int | None = None
    requests: int | None = None
    prompts: int | None = None
    """How many of the requests are new."""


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
        return np.array([role in roles for role in Role])[self.role]

    def markers(self) -> list[str]:
        return sorted({meaning.marker for meaning in self.meanings if meaning.marker})


def read_marks(ranges: Ranges, options: MarkOptions) -> RangeRoles:
    columns = ranges.label.codes, ranges.origin, ranges.domain.codes
    place, first = group(*columns)
    texts, domains = [*ranges.label.texts, ""], [*ranges.domain.texts, "default"]
    distinct = zip(*(column[first].tolist() for column in columns), strict=True)
    labels = [_Label(texts[text].strip(), Origin(origin), domains[domain]) for text, origin, domain in distinct]
    options, notices = _drop_unused_options(options, labels)
    meanings = _drop_echoes([_meaning_of(label, options) for label in labels], labels)
    meanings = _with_drafts(meanings, labels)
    meanings, hiding = _prefer_marks_to_events(meanings)
    role = np.array([meaning.role for meaning in meanings], np.int8)[place]
    role[ranges.backward & ((role == Role.OP) | (role == Role.FRAMEWORK_OP))] = Role.NODE
    unused = [label for label, meaning in zip(labels, meanings, strict=True) if meaning.role == Role.NONE]
    other_domains = sorted({label.domain for label in unused if _might_be_module(label)} - {"communication"})
    return RangeRoles(meanings, place.astype(code_type(len(meanings))), role, other_domains, notices + hiding)


def _might_be_module(label: _Label) -> bool:
    is_unnamed = label.domain.startswith(UNNAMED_DOMAIN)
    return label.origin == Origin.MSTX or (is_unnamed and not _LIBRARY_LABEL.match(label.text))


def _drop_unused_options(options: MarkOptions, labels: list[_Label]) -> tuple[MarkOptions, list[Notice]]:
    """Drop the options that find nothing where the defaults do. In a comparison they are often for the other side."""

    def finds(role: Role, tried: MarkOptions) -> bool:
        return any(_meaning_of(label, tried).role == role for label in labels)

    notices = []
    usual = replace(options, step_pattern=None)
    if options != usual and not finds(Role.STEP, options) and finds(Role.STEP, usual):
        notices.append(notice("step_pattern_unused"))
        options = usual
    usual = replace(options, module_pattern=None, domains=())
    if options != usual and not finds(Role.MODULE, options) and finds(Role.MODULE, usual):
        flags = {"--module-pattern": options.module_pattern, "--domain": options.domains}
        notices.append(notice("module_options_unused", flags=[flag for flag, given in flags.items() if given]))
        options = usual
    return options, notices


def _prefer_marks_to_events(meanings: list[Meaning]) -> tuple[list[Meaning], list[Notice]]:
    """The user's marks win over the profiler's module events. With both, each module would lie inside its own twin."""
    events = {meaning for meaning in meanings if meaning.marker == _MODULE_EVENTS}
    marked = {meaning.text for meaning in meanings if meaning.role == Role.MODULE and meaning not in events}
    if not marked:
        return meanings, []
    kept = [meaning._replace(role=Role.NONE) if meaning in events else meaning for meaning in meanings]
    if len(events) > _HIDDEN_EVENTS_FACTOR * len(marked):
        return kept, [notice("marks_hide_events", marks=len(marked), events=len(events))]
    return kept, []


def _with_drafts(meanings: list[Meaning], labels: list[_Label]) -> list[Meaning]:
    """Only where something verifies is a range called `draft` sure to be a server's."""
    if not any(label.text.startswith(_VERIFICATION) for label in labels):
        return meanings
    drafts = (_DRAFT.fullmatch(label.text) for label in labels)
    return [
        Meaning(Role.DRAFT, AFTER_VERIFYING if any(draft.groups()) else BEFORE_VERIFYING) if draft else meaning
        for meaning, draft in zip(meanings, drafts, strict=True)
    ]


def _drop_echoes(meanings: list[Meaning], labels: list[_Label]) -> list[Meaning]:
    """vLLM follows each call with an empty range that repeats the module, with its outputs if any, and no inputs."""
    texts = {place: labels[place].text for place, meaning in enumerate(meanings) if meaning.marker == _DICT_LABELS}
    with_inputs = {meanings[place].text for place, text in texts.items() if "'Inputs':" in text}
    kept = meanings.copy()
    for place, text in texts.items():
        if "'Outputs':" in text or (meanings[place].text in with_inputs and "'Inputs':" not in text):
            kept[place] = Meaning(Role.NONE)
    return kept


def _meaning_of(label: _Label, options: MarkOptions) -> Meaning:
    text = label.text
    if not text:
        return Meaning(Role.NONE)
    step = re.search(options.step_pattern, text) if options.step_pattern else _STEP.fullmatch(text)
    if step:
        return Meaning(Role.STEP, _first_group(step), "step markers")
    if served := step_label(text):
        return Meaning(Role.STEP_LABEL, served.kind, "a server's step labels")
    if module := _as_module(label, options):
        return with_stated_phase(module)
    if text.startswith(_ENGINE):
        return Meaning(Role.ENGINE, text.removeprefix(_ENGINE), "autograd nodes")
    if label.origin == Origin.OP and _NODE.fullmatch(text):
        return Meaning(Role.NODE, text, "autograd nodes")
    if _OP.fullmatch(text) and not _LIBRARY_LABEL.match(text):
        return Meaning(Role.FRAMEWORK_OP, text, "ops")
    return Meaning(Role.OP, text) if label.origin == Origin.OP and not _STEP.fullmatch(text) else Meaning(Role.NONE)


def with_stated_phase(module: Meaning) -> Meaning:
    """In `mlp(F)`, `mlp(B)` and `mlp(W)`, the letters stand for forward, backward and the weights' gradients."""
    match = _PHASED.fullmatch(module.text)
    return module._replace(text=match[1], is_backward=match[2] != "F") if match else module


def _first_group(match: re.Match[str]) -> str:
    """A user's pattern need not have a group, and its group need not take part in the match."""
    return match.groups("")[0] if match.groups() else ""


def _as_module(label: _Label, options: MarkOptions) -> Meaning | None:
    text, origin, domain = label
    is_chosen = domain.casefold() in [name.casefold() for name in options.domains]
    if options.domains and not (is_chosen and origin in (Origin.NVTX, Origin.MSTX)):
        return None
    if options.module_pattern:
        match = re.search(options.module_pattern, text)
        if not match:
            return None
        return Meaning(Role.MODULE, _first_group(match) or text, "ranges that match --module-pattern")
    if origin == Origin.MODULE_CALL:
        return Meaning(Role.MODULE, re.sub(r"^nn\.Module: |_\d+$", "", text), _MODULE_EVENTS)
    if match := _MODULE_SCOPE.fullmatch(text):
        return Meaning(Role.MODULE, match[1], "record_function marks")
    if match := _MODULE_DICT.match(text):
        return Meaning(Role.MODULE, match[1], _DICT_LABELS)
    if origin == Origin.MSTX and (is_chosen or domain.casefold() == "module"):
        return Meaning(Role.MODULE, text, "MSTX ranges")
    if origin != Origin.NVTX or text.startswith((_ENGINE, "ProfilerStep#")):
        return None
    if domain == _FUNCTIONS_DOMAIN and _FUNCTION_LABEL.match(text):
        return None
    is_from_library = _LIBRARY_DOMAIN.match(domain) or _LIBRARY_LABEL.match(text) or _OP.fullmatch(text)
    return Meaning(Role.MODULE, text, "NVTX ranges") if is_chosen or not is_from_library else None


def step_label(label: str) -> StepLabel | None:
    """Read the label that vLLM, SGLang or ATOM puts around each step of a server."""
    if match := _VLLM.fullmatch(label):
        total, prompts, prompt_tokens, generations, generated_tokens = match.groups("0")
        tokens = int(total) or int(prompt_tokens) + int(generated_tokens)
        requests = _count(prompts) + _count(generations)
        return StepLabel(_kind_of_batch(prompts, generations), tokens or None, requests, _count(prompts))
    if match := _OLD_VLLM.fullmatch(label):
        new, cached = map(_count, match.groups())
        return StepLabel(_kind_of_batch(*match.groups()), None if new else cached, new + cached, new)
    if match := _SGLANG.fullmatch(label):
        mode, figures = (match[1] or match[3]).lower(), match[2] or match[4] or ""
        stated = (re.search(rf"\b{name}=(\d{{1,9}})", figures) for name in ("toks?", "bs"))
        tokens, requests = (int(figure[1]) if figure else 0 for figure in stated)
        # The other modes are those of speculative decoding, which keeps an unknown number of its tokens.
        kind = _SGLANG_KINDS.get(mode, DECODE)
        if kind == DECODE:
            return StepLabel(kind, (tokens or requests or None) if mode == DECODE else None, requests)
        return StepLabel(kind, tokens or None, requests, requests)
    return None


def _count(digits: str) -> int:
    return int(digits) if len(digits) <= _MOST_DIGITS else 0


def _kind_of_batch(prompts: str, generations: str) -> str:
    """The counts of requests stay text, since a damaged one can have more digits than `int` takes."""
    if prompts.strip("0"):
        return MIXED if generations.strip("0") else PREFILL
    return DECODE if generations.strip("0") else ""


def module_name(label: str, parent_label: str | None) -> str:
    """The label without its counter or layer index. An attribute path also loses the part that names its parent."""
    if not _ATTRIBUTE_PATH.fullmatch(label):
        return _COUNTER.sub("", label)
    # A module that the layers share, such as a rotary embedding, keeps the first layer's index under every parent.
    label, parent = _INDEX.sub(".0", label), _INDEX.sub(".0", parent_label or "")
    if parent and label.startswith(f"{parent}."):
        label = label.removeprefix(parent)
    return _INDEX.sub("", label).lstrip(".") or "(item)"

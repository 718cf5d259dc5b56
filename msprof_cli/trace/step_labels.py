"""The labels that vLLM, SGLang and ATOM put around each step of a server."""

import re
from typing import NamedTuple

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

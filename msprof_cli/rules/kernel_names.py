"""What the names of a slow shape's kernels give away, and shapes in words."""

import re
from collections.abc import Iterator

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.profile.roofline import ALIGNMENT
from msprof_cli.spelling import gist
from msprof_cli.words import shortened

_LONGEST_NAME = 60
_SIDES = {"matmul": ("batch", "M", "N", "K"), "attention": ("batch", "heads", "queries", "keys", "head size")}
_UNALIGNED = re.compile(r"align[12](?!\d)")
_ARCHITECTURE = re.compile(r"(?<![a-z])sm_?(\d{2,3})|cutlass_(\d{2,3})_|(volta|turing|ampere)_", re.IGNORECASE)
_NAMED_ARCHITECTURES = {"volta": 70, "turing": 75, "ampere": 80}
_OWN_ARCHITECTURES = {"A100|A800": 80, "H100|H200|H800|H20": 90, "B200|B300": 100}
_ATTENTION_BACK_ENDS = {
    "cuDNN": "cudnn",
    "FlashInfer": "flashinfer",
    "the memory-efficient back end": "fmha_cutlass",
    "FlashAttention": "flash_fwd|flash_bwd|flash::",
}


def short(kernel: str) -> str:
    return shortened(gist(kernel), _LONGEST_NAME)


def in_words(category: str, shape: str) -> str:
    """A matmul's `1,788,768,3072` as `M 788, N 768, K 3072`."""
    names, sides = _SIDES.get(category.removesuffix(" backward"), ()), shape.split(",")
    if len(names) != len(sides):
        return f"[{shape.replace(';', '] and [')}]"
    return ", ".join(
        f"{name} {side}" for name, side in zip(names, sides, strict=True) if (name, side) != ("batch", "1")
    )


def padding(shape: str) -> Iterator[Phrase]:
    """For each of a matmul's N and K that does not fill the matrix units' tiles."""
    for name, side in zip("NK", map(int, shape.split(",")[2:]), strict=False):
        if side % ALIGNMENT:
            yield phrase("misaligned.pad", name=name, side=side, padded=side + -side % ALIGNMENT)


def give_aways(kernel: str, device: str, baseline_kernel: str | None = None) -> Iterator[Phrase]:
    if unaligned := _UNALIGNED.search(kernel):
        yield phrase("kernel_name.unaligned", part=unaligned[0])
    built_for = _ARCHITECTURE.search(kernel)
    own = next((number for chips, number in _OWN_ARCHITECTURES.items() if re.search(chips, device)), None)
    if built_for and own:
        stated = next(filter(None, built_for.groups())).lower()
        number = _NAMED_ARCHITECTURES.get(stated) or int(stated)
        if number < own:
            yield phrase("kernel_name.older", number=number, own=own)
    before, after = _back_end(baseline_kernel or ""), _back_end(kernel)
    if before and after and before != after:
        yield phrase("kernel_name.back_end", before=before, after=after)


def _back_end(kernel: str) -> str | None:
    return next((name for name, pattern in _ATTENTION_BACK_ENDS.items() if re.search(pattern, kernel.lower())), None)

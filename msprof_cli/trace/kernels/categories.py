"""What a kernel does, by the rules in categories.toml."""

import re
import tomllib
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from msprof_cli.trace.model import Kind

COMMUNICATION = "communication"
COPY = "copy"
OTHER = "other"

# How Ascend, PyTorch and C++ spell each type, in lower case.
_SPELLINGS = {
    "fp64": ("double", "float64"),
    "fp32": ("float", "float32"),
    "fp16": ("float16", "half"),
    "bf16": ("bf16", "bfloat16"),
    "int64": ("int64", "long", "long int", "long long", "__int64"),
    "int32": ("int32", "int"),
    "int16": ("int16", "short", "short int"),
    "int8": ("int8", "signed char", "char"),
    "int4": ("int4",),
    "uint64": ("uint64", "unsigned long", "long unsigned int"),
    "uint32": ("uint32", "unsigned int"),
    "uint16": ("uint16", "unsigned short", "short unsigned int"),
    "uint8": ("uint8", "unsigned char", "byte"),
    "bool": ("bool",),
}
_DTYPES = {spelling: dtype for dtype, spellings in _SPELLINGS.items() for spelling in spellings}
_NOISE = re.compile(r"^void |\(anonymous namespace\)::|<unnamed>::|^std::enable_if<.*?>::type ")
_FOREACH_COPY = re.compile(r"foreach_?copy|CopyFunctor|\bCopy<", re.IGNORECASE)
# A replayed Ascend kernel has its binary's name: the op type, then a hash, formats or a mode.
_BINARY = re.compile(r"([A-Z][A-Za-z0-9]*)_(?:\w*_)?(?:[0-9a-f]{32}|high_p[a-z]+|ND|NZ|mix_ai[cv])(?:_\w*)?")
_FUNCTOR = re.compile(r"\b(?![AB]Unary|Binary|gpu_kernel)(\w+Functor\w*|\w+_kernel_(?:cuda|impl)|\w+KernelImpl)")


@cache
def _rules() -> dict[str, Any]:
    def compiled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: compiled(item) for key, item in value.items()}
        return re.compile(value.replace("\n", ""))

    return dict(compiled(tomllib.loads(files(__package__).joinpath("categories.toml").read_text("utf-8"))))


def _first_rule(section: str, text: str) -> str | None:
    lowered = text.lower()
    return next((name for name, pattern in _rules()[section].items() if pattern.search(lowered)), None)


def category_names() -> list[str]:
    return [*_rules()["categories"], COMMUNICATION, COPY, OTHER]


@lru_cache(maxsize=1 << 16)
def function_name(kernel: str) -> str:
    """A GPU kernel's name without its return type, template arguments and parameters."""
    plain = _NOISE.sub("", kernel)
    # CUTLASS launches everything through a few entry points, and names the real kernel in the first argument.
    plain = re.sub(r"^cutlass\w*::(?:Kernel2?|device_kernel)<", "", plain)
    return re.split(r"[<>(]", plain, maxsplit=1)[0].strip()[:400] or kernel[:400]


def short_name(kernel: str) -> str:
    """For display: PyTorch's kernels all begin alike, and differ deep in their template arguments."""
    if "<" not in kernel:
        return kernel.removeprefix("void ")
    plain = re.sub(
        r"\b(?:at|native|c10|std|cuda|detail|\w+_internal)::|\((?:unsigned )?(?:int|bool|long)\)|void ", "", kernel
    )
    return _NOISE.sub("", plain)[:300]


def gist(kernel: str) -> str:
    """For a narrow column: the part of a kernel's name that says the most."""
    if kernel.startswith("aclnn"):
        return ascend_op_type(kernel)
    name = function_name(kernel).rpartition("::")[2]
    if "elementwise" in name and (functors := _FUNCTOR.findall(kernel[:2000])):
        return str(functors[-1])
    return name or kernel


def without_binary_suffix(name: str) -> str:
    return found[1] if (found := _BINARY.fullmatch(name[:400])) else name


def ascend_op_type(kernel: str) -> str:
    """The op type in names such as aclnnMm_MatMulCommon_MatMulV2, trans_TransData_3 and Conv2D1."""
    if kernel != (op_type := without_binary_suffix(kernel)):
        return op_type
    parts = [part for part in kernel.split("_") if part and not part.isdigit()] or [kernel]
    if kernel.startswith(("aclnn", "trans_")) or parts[-1] == "MemSet":
        return parts[-1]
    return re.sub(r"(?<![V\d])\d+$", "", kernel) or kernel


@lru_cache(maxsize=1 << 16)
def is_communication(kernel: str) -> bool:
    name = function_name(kernel).lower()
    return bool(_rules()["communication"].search(name)) and not _rules()["fused_communication"].search(name)


def collective_of(kernel: str) -> str | None:
    """The collective that a communication kernel's name states, such as all_reduce."""
    return _first_rule("collectives", function_name(kernel))


@lru_cache(maxsize=1 << 16)
def category_of(kernel: str, kind: int = Kind.COMPUTE, op_type: str | None = None, op: str | None = None) -> str:
    """On Ascend the op type decides. The launching op is the last resort."""
    if kind != Kind.COMPUTE:
        return COMMUNICATION if kind == Kind.COMM else COPY
    if op_type:
        category = _first_rule("categories", op_type[:400])
    else:
        signature = kernel[:2000]
        category = _first_rule("categories", function_name(kernel)) or _first_rule("categories", signature)
        if category == "elementwise":
            category = _first_rule("inside_elementwise", signature) or category
    of_op = _first_rule("categories", op[:400]) if op and "::" in op else None
    if category == "optimizer" and _FOREACH_COPY.search(f"{op} {op_type or kernel[:2000]}"):
        return "layout"
    # cuDNN and MIOpen run many convolutions as plain GEMMs.
    return of_op if (category, of_op) == ("matmul", "convolution") and of_op else category or of_op or OTHER


@lru_cache(maxsize=1 << 16)
def dtype_of(kernel: str, input_dtypes: str | None) -> str | None:
    """The type of the first operand as recorded, else as the kernel's name gives it."""
    if not input_dtypes:
        return _first_rule("dtypes", kernel[:400])
    first = input_dtypes.split(";")[0].strip().lower().removeprefix("dt_").removeprefix("c10::")
    return "fp8" if "float8" in first else _DTYPES.get(first)

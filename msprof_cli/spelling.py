"""How vendors spell a kernel's name, and how to cut it down to the part that matters."""

import re

# Patterns read only the start of a name, since some of them take quadratic time and a name can have any length.
MAX_NAME_CHARS = 400  # Without its arguments, only a mangled name is longer.
MAX_SIGNATURE_CHARS = 2000  # PyTorch names the functor of a kernel deep in its template arguments.
_MAX_SHOWN_CHARS = 300  # More would fill a table with template arguments.

_NOISE = re.compile(r"^void |\(anonymous namespace\)::|<unnamed>::|^std::enable_if<.*?>::type ")
_USUAL_QUALIFIERS = re.compile(
    r"\b(?:at|native|c10|std|cuda|detail|\w+_internal)::|\((?:unsigned )?(?:int|bool|long)\)|void "
)
# CUTLASS launches everything through a few entry points, and names the real kernel in the first argument.
_CUTLASS_ENTRY = re.compile(r"^cutlass\w*::(?:Kernel2?|device_kernel)<")
_FUNCTOR = re.compile(r"\b(?![AB]Unary|Binary|gpu_kernel)(\w+Functor\w*|\w+_kernel_(?:cuda|impl)|\w+KernelImpl)")
# A replayed Ascend kernel has its binary's name: the op type, then an MD5 hash, formats or a mode.
_BINARY = re.compile(r"([A-Z][A-Za-z0-9]*)_(?:\w*_)?(?:[0-9a-f]{32}|high_p[a-z]+|ND|NZ|mix_ai[cv])(?:_\w*)?")


def function_name(kernel: str) -> str:
    """A GPU kernel's name without its return type, template arguments and parameters."""
    signature = _CUTLASS_ENTRY.sub("", _NOISE.sub("", kernel))
    name = re.split(r"[<>(]", signature, maxsplit=1)[0].strip() or kernel
    return name[:MAX_NAME_CHARS]


def short_name(kernel: str) -> str:
    """For display. It keeps the template arguments, since only they tell PyTorch's kernels apart."""
    if "<" not in kernel:
        return kernel.removeprefix("void ")
    return _NOISE.sub("", _USUAL_QUALIFIERS.sub("", kernel))[:_MAX_SHOWN_CHARS]


def gist(kernel: str) -> str:
    """The one word of a kernel's name that says the most, such as the functor of an elementwise kernel."""
    if kernel.startswith("aclnn"):
        return ascend_op_type(kernel)
    name = function_name(kernel).rpartition("::")[2]
    if "elementwise" in name and (functors := _FUNCTOR.findall(kernel[:MAX_SIGNATURE_CHARS])):
        return str(functors[-1])
    return name or kernel


def without_binary_suffix(name: str) -> str:
    binary = _BINARY.fullmatch(name[:MAX_NAME_CHARS])
    return binary[1] if binary else name


def ascend_op_type(kernel: str) -> str:
    """The op type in names such as aclnnMm_MatMulCommon_MatMulV2, trans_TransData_3 and Conv2D1."""
    op_type = without_binary_suffix(kernel)
    if op_type != kernel:
        return op_type
    words = [word for word in kernel.split("_") if word and not word.isdigit()] or [kernel]
    if kernel.startswith(("aclnn", "trans_")) or words[-1] == "MemSet":
        return words[-1]
    return re.sub(r"(?<![V\d])\d+$", "", kernel) or kernel

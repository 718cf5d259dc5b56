"""An op's input shapes in the model's spelling, from each way in which the profilers write them."""

import re
from functools import lru_cache

_SHAPES = re.compile(r"[\d,;|-]*\d[\d,;|-]*")


def operand_shapes(recorded: object) -> str | None:
    """`4,8;8,2;` for `[[4, 8], [8, 2], []]`. The tensors of a list are parted by `|`. None if no operand has sides."""
    return _spelled(str(recorded))


@lru_cache(maxsize=1 << 14)
def _spelled(recorded: str) -> str | None:
    text = re.sub(r'[\s"]', "", recorded)
    if text.startswith("["):
        depth, spelled = 0, ""
        for character in text:
            depth += (character == "[") - (character == "]")
            if character == ",":
                spelled += ";" if depth == 1 else "|" if spelled.endswith("]") else ","
            else:
                spelled += character
        text = re.sub(r"[][]", "", spelled)
    return text if _SHAPES.fullmatch(text) else None

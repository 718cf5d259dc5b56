"""The sizes of a transformer, from a preset or a Hugging Face config.json."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from msprof_cli.errors import InputError, UsageError
from msprof_cli.notices import Notice, notice
from msprof_cli.readers.files import read_text, reading
from msprof_cli.simulator.data import load

_LARGEST_SIZE = 1 << 24  # No model comes near this, and products of larger sizes would overflow.
_LONGEST_FAMILY = 60  # It is part of many modules' names.
_REMEDY = "Give the config.json of a decoder-only Hugging Face model, or a preset."


class Architecture(NamedTuple):
    family: str
    """The start of its class names."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    vocabulary: int
    experts: int = 0
    active_experts: int = 0
    expert_intermediate: int = 0
    shared_intermediate: int = 0
    dense_layers: int = 0
    """The first layers of an MoE model may have a plain MLP."""
    kv_rank: int = 0
    """Latent attention compresses keys and values to this width. `head_size` is then that of a value."""
    query_rank: int = 0
    key_size: int = 0
    """The part of a latent head's key that is not rotated."""
    rope_size: int = 0

    def is_sparse(self, layer: int) -> bool:
        return self.experts > 0 and layer >= self.dense_layers


PRESETS = {name: Architecture(**sizes) for name, sizes in load("presets").items()}


def config_path(model: str | Path) -> Path | None:
    """The file behind `model`; None for a preset."""
    path = Path(model)
    if str(model).strip().lower() in PRESETS:
        return None
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.suffix.lower() == ".json":
        return path
    raise UsageError(f"There is no model {str(model)!r}. Give one of {', '.join(PRESETS)}, or a config.json.")


def load_architecture(model: str | Path, *, quantized: bool = False) -> tuple[Architecture, list[Notice]]:
    """The architecture, and notices of what it leaves out."""
    path = config_path(model)
    if path is None:
        return PRESETS[str(model).strip().lower()], []
    config = _Config(path)
    return config.architecture(), config.notices(quantized=quantized)


class _Config:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with reading(path):
                top = json.loads(read_text(path, "settings-bytes"))
        except ValueError as error:
            raise InputError(path, f"it is not valid JSON: {error}", _REMEDY) from error
        if not isinstance(top, dict):
            raise InputError(path, "it is not a JSON object", _REMEDY)
        top = _lower_keys(top)
        # A multimodal model keeps its language model one level down.
        self.inner = isinstance(top.get("text_config"), dict)
        self.values = top | _lower_keys(top["text_config"]) if self.inner else top

    def size(self, *keys: str, default: int | None = None) -> int:
        """The first of `keys` that is given; families spell them differently."""
        key = next((key for key in keys if key in self.values), None)
        if key is None:
            if default is None:
                raise InputError(self.path, f"it has no {keys[0]}", _REMEDY)
            return default
        value, least = self.values[key], 0 if default == 0 else 1
        if type(value) not in (int, float) or not least <= value <= _LARGEST_SIZE or value % 1:
            cause = f"{key} must be a whole number from {least} to {_LARGEST_SIZE:,}, but is {value!r}"
            remedy = "Write the number without quotes." if isinstance(value, str) else _REMEDY
            raise InputError(self.path, cause, remedy)
        return int(value)

    def family(self) -> str:
        classes = self.values.get("architectures")
        name = classes[0] if isinstance(classes, list) and classes else str(self.values.get("model_type", "")).title()
        return re.sub(r"For[A-Z]\w*$|(LMHead)?Model$|[\W_]", "", str(name))[:_LONGEST_FAMILY] or "Transformer"

    def architecture(self) -> Architecture:
        hidden, heads = self.size("hidden_size", "n_embd", "d_model"), self.size("num_attention_heads", "n_head")
        experts = self.size("num_experts", "num_local_experts", "n_routed_experts", default=0)
        # GPT-2 implies its MLP's size, and a model with only MoE layers may not give one.
        usual = 4 * hidden if "n_embd" in self.values else self.size("moe_intermediate_size", default=0)
        intermediate = self.size("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner", default=usual or None)
        expert_size = self.size("moe_intermediate_size", default=intermediate)
        plain = Architecture(
            self.family(),
            self.size("num_hidden_layers", "num_layers", "n_layer"),
            hidden,
            heads,
            self.size("num_key_value_heads", "multi_query_group_num", default=heads),
            self.size("head_dim", "v_head_dim", default=None if hidden % heads else hidden // heads),
            intermediate,
            self.size("vocab_size", "padded_vocab_size"),
            experts,
            self.size("num_experts_per_tok", "moe_topk") if experts else 0,
            expert_size,
            self.size("shared_expert_intermediate_size", default=0)
            or self.size("n_shared_experts", default=0) * expert_size,
            self.size("first_k_dense_replace", default=0),
        )
        if heads % plain.kv_heads:
            raise InputError(self.path, "num_key_value_heads does not divide num_attention_heads", _REMEDY)
        if plain.active_experts > experts:
            raise InputError(self.path, f"num_experts_per_tok is more than its {experts} experts", _REMEDY)
        return self.with_latent_attention(plain) if "kv_lora_rank" in self.values else plain

    def with_latent_attention(self, plain: Architecture) -> Architecture:
        """The defaults are DeepSeek's. Some configs give the rotated part as `head_dim`."""
        return plain._replace(
            head_size=self.size("v_head_dim", default=128),
            kv_rank=self.size("kv_lora_rank"),
            query_rank=self.size("q_lora_rank", default=0),
            key_size=self.size("qk_nope_head_dim", default=128),
            rope_size=self.size("qk_rope_head_dim", default=64),
        )

    def notices(self, *, quantized: bool) -> list[Notice]:
        left_out = {
            "all but the language model": self.inner,
            "quantisation": "quantization_config" in self.values and not quantized,
            "sliding windows": "sliding_window" in self.values and self.values.get("use_sliding_window", True),
            "the encoder": self.values.get("is_encoder_decoder"),
        }
        names = [name for name, present in left_out.items() if present]
        return [notice("plain_decoder", path=str(self.path), left_out=names)] if names else []


def _lower_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in values.items() if value is not None}

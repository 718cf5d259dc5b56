"""Writes models.json.gz: the ops that tiny Hugging Face models run on the CPU, each with the module that ran it.

Run by hand, with torch and transformers 4 installed. The modules' own names give the right answers, so those owe
nothing to our rules. The order of ops is real; the kernels that a GPU would launch for them are not recorded.
"""

import gzip
import json
import re
import sys
from pathlib import Path

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

LAYERS = 3
SIZES = {"hidden_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": 4, "vocab_size": 64, "pad_token_id": 0}
DECODER = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MODELS = {
    "llama": DECODER,
    "qwen3": DECODER,
    "gemma2": DECODER,
    "olmo2": DECODER,
    "phi": SIZES | {"intermediate_size": 64},
    "phi3": DECODER,
    "gpt2": SIZES,
    "gpt_neox": SIZES | {"intermediate_size": 64},
    "opt": SIZES | {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "bert": SIZES | {"intermediate_size": 64, "is_decoder": True},
    "mixtral": DECODER | {"num_local_experts": 4},
    "qwen2_moe": DECODER | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "deepseek_v3": SIZES | LATENT | EXPERTS | {"num_key_value_heads": 4, "intermediate_size": 64},
    "mamba": SIZES,
}
# By the end of the path of the module that owns a matmul.
PARTS = {
    r"(moe|mlp)\.(gate|router)$": "Layer/MoE/Router",
    r"expert": "Layer/MoE/Experts",
    r"(\.[qkv]_\w*proj|kv_\w+|qkv_proj|c_attn|query|key|value)$": "Layer/Attention/QKV",
    r"(o_proj|attn\.(out_proj|c_proj|dense)|attention\.(output\.)?dense)$": "Layer/Attention/Output",
    r"(attn|attention|self)$": "Layer/Attention/Core",
    r"(gate_proj|up_proj|c_fc|fc1|h_to_4h|intermediate\.dense)$": "Layer/MLP/Up",
    r"(down_proj|c_proj|fc2|4h_to_h|output\.dense)$": "Layer/MLP/Down",
    r"lm_head|embed_out|^cls\.": "Head",
    r"rotary_emb$": "Embedding",
}
NO_KERNEL = re.compile(r"empty|detach|_local_scalar|lift_fresh|_unsafe_view|record_function|unsafe_split")


class Recorder(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.ops, self.stack, self.owners, self.in_backward = [], [], {}, False
        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: self.stack.append(name))
            module.register_forward_hook(lambda *_: self.stack.__delitem__(-1), always_call=True)

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        name, node = function.__name__.partition(".")[0], torch._C._current_autograd_node()
        owner = self.stack[-1] if self.stack else self.owners.get(node and node._sequence_nr(), "")
        self.owners.setdefault(torch.autograd._get_sequence_nr() - 1, owner)
        if name.rstrip("_") in ("add", "sub") and not torch.is_tensor(args[1]):
            name = "add_scalar"
        if not function.is_view and not NO_KERNEL.search(name):
            is_telling = re.search("mm$|scaled_dot", name)
            part = next((part for ending, part in PARTS.items() if re.search(ending, owner)), "?") if is_telling else ""
            self.ops.append((name, part, self.in_backward))
        return function(*args, **(kwargs or {}))


def recorded(name, attention, mode):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, use_cache=False, **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(torch.bfloat16)
    model.train(mode != "inference")
    for module in model.modules():  # With dropout, the CPU has no fused attention.
        for field in ("p", "dropout", "dropout_prob", "attention_dropout"):
            if attention == "sdpa" and isinstance(getattr(module, field, None), float):
                setattr(module, field, 0.0)
    if mode in ("recompute", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    optimizer, batches = torch.optim.AdamW(model.parameters(), foreach=True), torch.randint(1, 64, (2, 2, 6))
    with Recorder(model) as recorder, torch.set_grad_enabled(mode != "inference"):
        for tokens in batches:
            loss = model(tokens, labels=None if mode == "inference" else tokens).loss
            if mode != "inference":
                recorder.in_backward = True
                loss.backward()
                recorder.in_backward = False
                optimizer.step()
                optimizer.zero_grad()
    return recorder.ops


def main():
    runs = {}
    for name in MODELS:
        for attention in ("eager",) if name == "mamba" else ("sdpa", "eager"):
            for mode in ("inference", "training", "recompute", "reentrant"):
                ops = recorded(name, attention, mode)
                runs[f"{name} {attention} {mode}"] = " ".join(f"{op}:{part}:{int(back)}" for op, part, back in ops)
    Path(sys.argv[1]).write_bytes(gzip.compress(json.dumps(runs, indent=0).encode(), mtime=0))


main()

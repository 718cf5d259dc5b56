"""Records one step of many architectures on the CPU: each op with its true path, its phase and a plausible time.

    python record_architectures.py development architectures.json.gz
    python record_architectures.py aside ELSEWHERE.json.gz

Run by hand, with torch 2.13, transformers 5.27, diffusers 0.43 and peft 0.22. A third of the architectures is kept
aside, and not tuned on: move one to DEVELOPMENT once its misses have been looked at.
score_models.py scores either file.

The models have their published widths and about eight layers, with no weights. The order and shapes of ops are real.
Times are a roofline's, and true_paths.py gives the paths. Where an accelerator has a fused kernel, one op is recorded:
attention, dropout, norms that PyTorch fuses, causal convolutions, scans and delta rules. The names in FUSED are ours,
as are all the kernels' names, in support/corpus.py. A model that is given no labels trains on a squared error.
"""

import gzip
import json
import math
import re
import sys
from functools import partial
from pathlib import Path

import diffusers
import peft
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from transformers.initialization import no_init_weights
from true_paths import Paths

LAYERS, BATCH, TOKENS, VOCABULARY = 8, 4, 1024, 32000
FLOPS_PER_NS, BYTES_PER_NS, LEAST_NS = 500_000, 2_500, 2_000  # About an H100's.
MAX_COMPUTED = 4096  # Larger floating-point tensors are only allocated. Control flow reads none of them.
NO_KERNEL = re.compile(r"empty|detach|_local_scalar|lift_fresh|_unsafe_view|record_function|unsafe_split|_assert")
# For a function of transformers: the op's name, the argument that its result is like, and its passes over memory.
FUSED = {
    "causal_conv1d_fn": ("causal_conv", 0, 1),
    "mamba_selective_scan": ("selective_scan", 0, 6),
    "mamba2_chunk_scan": ("chunk_scan", 0, 6),
    "torch_chunk_gated_delta_rule": ("delta_rule", 2, 5),
}


def tokens(length=TOKENS):
    return torch.randint(10, 1000, (BATCH, length))


def floats(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def labelled(**inputs):
    return inputs | {"labels": inputs["input_ids"]}


def pretrained(auto_class, inputs, kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, auto_class).from_config(config, dtype=torch.bfloat16), inputs


def language(kind, auto_class="AutoModelForCausalLM", **sizes):
    sizes = {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "pad_token_id": 0, "use_cache": False} | sizes
    return pretrained(auto_class, labelled(input_ids=tokens(512 if "Masked" in auto_class else TOKENS)), kind, **sizes)


def translator(kind, **sizes):
    return pretrained("AutoModelForSeq2SeqLM", {"input_ids": tokens(), "labels": tokens(512)}, kind, **sizes)


def listener(kind, auto_class, inputs, **sizes):
    return pretrained(auto_class, inputs | {"labels": tokens(128) % 2}, kind, **sizes)


def classifier(kind, **sizes):
    inputs = {"pixel_values": floats(64, 3, 224, 224), "labels": torch.randint(1000, (64,))}
    return pretrained("AutoModelForImageClassification", inputs, kind, num_labels=1000, **sizes)


def captioner(kind, patches, text, vision, **sizes):
    ids = tokens()
    ids[:, :patches] = 5
    inputs = labelled(input_ids=ids, pixel_values=floats(BATCH, 3, vision["image_size"], vision["image_size"]))
    text |= {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "use_cache": False}
    vision |= {"num_hidden_layers": 6, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    sizes |= {"text_config": text, "vision_config": vision | {"patch_size": 14}, "image_token_index": 5}
    return pretrained("AutoModelForImageTextToText", inputs, kind, **sizes)


def contrastive(kind):
    inputs = {"input_ids": torch.randint(10, 1000, (64, 64)), "pixel_values": floats(64, 3, 224, 224)}
    return pretrained("AutoModel", inputs, kind, vision_config={"patch_size": 16})


def denoiser(model_class, inputs, **sizes):
    return getattr(diffusers, model_class)(**sizes).to(torch.bfloat16), inputs | {"timestep": torch.ones(BATCH).long()}


def adapted(model_and_inputs, targets):
    model, inputs = model_and_inputs
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets)).base_model.model, inputs


def prompt(width):
    return {"encoder_hidden_states": floats(BATCH, 128, width)}


def latents(*shape, name="hidden_states"):
    return {name: floats(BATCH, *shape)}


DEVELOPMENT = {
    # Decoder
    "falcon": lambda: language("falcon"),
    "gptj": lambda: language("gptj"),
    "cohere": lambda: language("cohere"),
    "bloom": lambda: language("bloom", hidden_size=4096, n_head=32),
    "gemma3": lambda: language("gemma3_text"),
    "starcoder2": lambda: language("starcoder2"),
    # Experts
    "olmoe": lambda: language("olmoe", intermediate_size=1024),
    "glm4_moe": lambda: language("glm4_moe", head_dim=128, n_routed_experts=32),
    "gpt_oss": lambda: language("gpt_oss", num_local_experts=32),
    # Hybrid
    "falcon_mamba": lambda: language("falcon_mamba", hidden_size=4096),
    "mamba2": lambda: language("mamba2"),
    "jamba": lambda: language("jamba", num_hidden_layers=16, num_experts=4),
    "bamba": lambda: language("bamba", num_hidden_layers=12, attn_layer_indices=[3, 7, 11]),
    "nemotron_h": lambda: language("nemotron_h", hybrid_override_pattern="M-M-M*-M-M-M*-M-", num_hidden_layers=16),
    "falcon_h1": lambda: language("falcon_h1"),
    "qwen3_next": lambda: language("qwen3_next", num_experts=64),
    "qwen3_5": lambda: language("qwen3_5_text"),
    "lfm2": lambda: language("lfm2", num_hidden_layers=12, full_attn_idxs=[2, 5, 8, 10]),
    # Encoder
    "modernbert": lambda: language("modernbert", "AutoModelForMaskedLM"),
    "deberta": lambda: language(
        "deberta-v2", "AutoModelForMaskedLM", relative_attention=True, pos_att_type=["p2c", "c2p"]
    ),
    "wav2vec2": lambda: pretrained(
        "AutoModelForCTC", {"input_values": floats(BATCH, 320_000)}, "wav2vec2", layerdrop=0.0, mask_time_prob=0.0
    ),
    # Encoder-decoder
    "t5": lambda: translator(
        "t5", d_model=2048, d_ff=5120, num_heads=32, feed_forward_proj="gated-gelu", decoder_start_token_id=0
    ),
    "bart": lambda: translator("bart", encoder_layers=6, decoder_layers=6),
    "whisper": lambda: listener(
        "whisper",
        "AutoModelForSpeechSeq2Seq",
        {"input_features": floats(BATCH, 80, 3000)},
        d_model=1536,
        encoder_ffn_dim=6144,
        decoder_ffn_dim=6144,
        encoder_layers=6,
    ),
    # Vision
    "vit": lambda: classifier("vit"),
    "swin": lambda: classifier("swin"),
    "dinov2": lambda: classifier("dinov2"),
    # Vision-language
    "clip": lambda: contrastive("clip"),
    "llava": lambda: captioner("llava", 576, {"model_type": "llama"}, {"image_size": 336}),
    "paligemma": lambda: captioner(
        "paligemma",
        256,
        {"model_type": "gemma"},
        {"image_size": 224, "vision_use_head": False},
        projection_dim=3072,
    ),
    # Diffusion
    "dit": lambda: denoiser(
        "DiTTransformer2DModel",
        latents(4, 64, 64) | {"class_labels": torch.ones(BATCH).long()},
        num_layers=LAYERS,
        sample_size=64,
    ),
    "pixart": lambda: denoiser(
        "PixArtTransformer2DModel",
        latents(4, 128, 128) | prompt(4096),
        num_layers=LAYERS,
        caption_channels=4096,
        use_additional_conditions=False,
    ),
    "sd3": lambda: denoiser(
        "SD3Transformer2DModel",
        latents(16, 128, 128) | prompt(4096) | {"pooled_projections": floats(BATCH, 2048)},
        num_layers=LAYERS,
    ),
    "flux": lambda: denoiser(
        "FluxTransformer2DModel",
        latents(1024, 64)
        | prompt(4096)
        | {"pooled_projections": floats(BATCH, 768), "img_ids": floats(1024, 3), "txt_ids": floats(128, 3)},
        num_layers=4,
        num_single_layers=LAYERS,
    ),
    "wan": lambda: denoiser("WanTransformer3DModel", latents(16, 4, 32, 32) | prompt(4096), num_layers=LAYERS),
    "unet": lambda: denoiser(
        "UNet2DConditionModel", latents(4, 64, 64, name="sample") | prompt(768), cross_attention_dim=768
    ),
    # Convolutional
    "resnet": lambda: classifier("resnet"),
    "convnext": lambda: classifier("convnext"),
    "mobilenet_v2": lambda: classifier("mobilenet_v2"),
    # Adapter
    "mistral_lora_qv": lambda: adapted(language("mistral"), ["q_proj", "v_proj"]),
    "qwen2_lora_all": lambda: adapted(language("qwen2"), "all-linear"),
    "roberta_lora_all": lambda: adapted(
        language("roberta", "AutoModelForMaskedLM", max_position_embeddings=514), "all-linear"
    ),
    # More of each family
    "phi": lambda: language("phi"),
    "olmo2": lambda: language("olmo2"),
    "granite": lambda: language("granite"),
    "qwen2_moe": lambda: language("qwen2_moe"),
    "phimoe": lambda: language("phimoe", num_local_experts=8),
    "granite_hybrid": lambda: language(
        "granitemoehybrid",
        num_local_experts=0,
        shared_intermediate_size=8192,
        layer_types=["mamba", "mamba", "mamba", "attention"] * 2,
    ),
    "mamba": lambda: language("mamba", hidden_size=2560),
    "qwen3_5_moe": lambda: language("qwen3_5_moe_text", num_experts=32),
    "electra": lambda: language("electra", "AutoModelForMaskedLM", hidden_size=1024, intermediate_size=4096),
    "marian": lambda: translator("marian", encoder_layers=6, decoder_layers=6),
    "hubert": lambda: pretrained(
        "AutoModelForCTC", {"input_values": floats(BATCH, 320_000)}, "hubert", layerdrop=0.0, mask_time_prob=0.0
    ),
    "ijepa": lambda: classifier("ijepa"),
    "beit": lambda: classifier("beit"),
    "siglip": lambda: contrastive("siglip"),
    "regnet": lambda: classifier("regnet"),
    "convnextv2": lambda: classifier("convnextv2"),
    "sana": lambda: denoiser("SanaTransformer2DModel", latents(32, 32, 32) | prompt(2304), num_layers=LAYERS),
    "cogvideox": lambda: denoiser(
        "CogVideoXTransformer3DModel",
        latents(3, 16, 60, 90) | {"encoder_hidden_states": floats(BATCH, 226, 4096)},
        num_layers=LAYERS,
        sample_frames=9,
    ),
    "auraflow": lambda: denoiser(
        "AuraFlowTransformer2DModel", latents(4, 64, 64) | prompt(2048), num_single_dit_layers=LAYERS
    ),
    "llama_lora_mlp": lambda: adapted(language("llama"), ["gate_proj", "up_proj", "down_proj"]),
    "vit_lora_all": lambda: adapted(classifier("vit"), "all-linear"),
}
ASIDE = {
    "stablelm": lambda: language("stablelm"),
    "gpt_bigcode": lambda: language("gpt_bigcode", n_embd=2048, n_head=16),
    "exaone4": lambda: language("exaone4"),
    "glm": lambda: language("glm"),
    "persimmon": lambda: language("persimmon"),
    "ernie4_5_moe": lambda: language("ernie4_5_moe", moe_num_experts=16),
    "qwen3_moe": lambda: language("qwen3_moe", num_experts=32),
    "lfm2_moe": lambda: language("lfm2_moe", layer_types=["conv", "conv", "full_attention", "conv"] * 2),
    "bamba_all_mixers": lambda: language("bamba", attn_layer_indices=[]),
    "xlm_roberta_xl": lambda: language("xlm-roberta-xl", "AutoModelForMaskedLM", max_position_embeddings=514),
    "pegasus": lambda: translator("pegasus", encoder_layers=6, decoder_layers=6),
    "m2m_100": lambda: translator(
        "m2m_100", encoder_layers=6, decoder_layers=6, encoder_layerdrop=0, decoder_layerdrop=0
    ),
    "data2vec_vision": lambda: classifier("data2vec-vision"),
    "swinv2": lambda: classifier("swinv2"),
    "segformer": lambda: classifier("segformer"),
    "bit": lambda: classifier("bit"),
    "efficientnet": lambda: classifier("efficientnet"),
    "ltx_video": lambda: denoiser(
        "LTXVideoTransformer3DModel",
        latents(1024, 128)
        | prompt(4096)
        | {"encoder_attention_mask": None, "num_frames": 4, "height": 16, "width": 16},
        num_layers=LAYERS,
    ),
    "sd35_medium": lambda: denoiser(
        "SD3Transformer2DModel",
        latents(16, 128, 128) | prompt(4096) | {"pooled_projections": floats(BATCH, 2048)},
        num_layers=LAYERS,
        dual_attention_layers=(0, 1, 2, 3),
        qk_norm="rms_norm",
    ),
    "gemma2_lora_all": lambda: adapted(language("gemma2"), "all-linear"),
    "olmoe_lora_attention": lambda: adapted(language("olmoe"), ["q_proj", "k_proj", "v_proj", "o_proj"]),
}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf)]


def on_tensors(function, values):
    return tree_map(lambda leaf: function(leaf) if torch.is_tensor(leaf) else leaf, values)


def empty_on(device, like):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


class Hollow(TorchDispatchMode):
    """Gives large floating-point results their shapes, but no values."""

    results = {}  # noqa: RUF012

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        kwargs, inputs = kwargs or {}, tensors_in(args, kwargs)
        is_large = any(tensor.numel() > MAX_COMPUTED for tensor in inputs)
        if function.is_view or not is_large or function.__name__.startswith(("_unsafe_view", "nonzero", "set_")):
            return function(*args, **kwargs)
        if function.__name__.partition(".")[0].endswith("_") and inputs[0].is_floating_point():
            return args[0] if function._schema.returns else None
        if function.__name__.startswith("index.") and any(tensor.dtype == torch.bool for tensor in inputs):
            return function(*args, **kwargs)
        key = function, repr(on_tensors(lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype), (args, kwargs)))
        if key not in self.results:
            meta_args, meta_kwargs = on_tensors(partial(empty_on, "meta"), (args, kwargs))
            if "device" in meta_kwargs:
                meta_kwargs["device"] = torch.device("meta")
            self.results[key] = function(*meta_args, **meta_kwargs)
        if all(tensor.is_floating_point() for tensor in tensors_in(self.results[key])):
            return on_tensors(partial(empty_on, "cpu"), self.results[key])
        return function(*args, **kwargs)


def flops_of(name, args, result):
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return 2 * result.numel() * args[-1].shape[-2]
    if name == "_grouped_mm":
        return 2 * args[0].numel() * result.shape[-1]
    if name.startswith("convolution"):
        output, weight = (result, args[1]) if name == "convolution" else (args[0], args[2])
        return 2 * output.numel() * math.prod(weight.shape[1:]) * (1 if name == "convolution" else 2)
    return 0


def bytes_of(name, args, result):
    """A lookup reads only what it returns, and a broadcast tensor is read once."""
    tensors = tensors_in(result) * 2 if name in ("embedding", "index", "gather") else tensors_in(args, result)
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


class Recorder(Hollow):
    active = None

    def __init__(self, model):
        super().__init__()
        self.paths, self.phase, self.ops, self.forward_paths = Paths(model), "forward", [], {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(function, types, args, kwargs)
        name = function.__name__.partition(".")[0]
        if name.rstrip("_") in ("add", "sub") and not torch.is_tensor(args[1]):
            name = "add_scalar"
        flops = flops_of(name, args, result)
        if name.startswith("convolution") and args[-1 if name == "convolution" else -2] == 1:
            name = f"dense_{name}"
        is_state = self.phase == "optimizer" and not name.startswith("_foreach")  # Made in the first step alone.
        if function.is_view or NO_KERNEL.search(name) or is_state:
            self.path_of("view")
        else:
            self.record(name, flops, bytes_of(name, args, result))
        return result

    def record(self, name, flops, size):
        time_ns = LEAST_NS + max(flops / FLOPS_PER_NS, size / BYTES_PER_NS)
        self.ops.append((name, self.path_of(name), self.phase, int(round(time_ns, -2))))

    def path_of(self, name):
        """An op of the backward pass has the path of the forward op that made its autograd node."""
        if self.phase == "optimizer":
            return "Optimizer"
        if self.phase == "backward":
            node = torch._C._current_autograd_node()
            return self.forward_paths.get(node and node._sequence_nr(), self.ops[-1][1])
        path = self.paths.of(name)
        self.forward_paths.setdefault(torch.autograd._get_sequence_nr() - 1, path)
        return path


class Fused(torch.autograd.Function):
    """One op forward and one backward, whatever the CPU would run."""

    @staticmethod
    def forward(context, name, result, flops, passes, *inputs):
        context.name, context.inputs, context.flops = name, inputs, flops
        context.size = passes * bytes_of(name, inputs, result)
        Recorder.active.record(name, flops, context.size)
        return torch.empty(result.shape, dtype=result.dtype)

    @staticmethod
    def backward(context, _gradient):
        Recorder.active.record(f"{context.name}_backward", 2.5 * context.flops, 2 * context.size)
        return None, None, None, None, *map(torch.empty_like, context.inputs)


def fused(name, like, passes, *args, **kwargs):
    inputs = [tensor for tensor in tensors_in(args, kwargs) if tensor.is_floating_point()]
    result = Fused.apply(name, args[like], 0, passes, *inputs)
    return (result, None) if name == "delta_rule" else result


def attention(query, key, value, *_, is_causal=False, **_options):
    flops = (2 if is_causal else 4) * query.numel() * key.shape[-2]
    # Flash attention lays its result out by token, so the transpose that follows is free.
    return Fused.apply("_scaled_dot_product", query.transpose(1, 2), flops, 1, query, key, value).transpose(1, 2)


def dropout(values, p=0.5, training=True, _inplace=False):
    return fused("dropout", 0, 1, values) if p and training else values


def fuse(model):
    torch.nn.functional.scaled_dot_product_attention = attention
    torch.nn.functional.dropout = dropout
    torch.nn.functional.rms_norm = partial(fused, "rms_norm", 0, 1)
    for source in {sys.modules[type(module).__module__] for module in model.modules()}:
        for function in FUSED.keys() & vars(source).keys():
            setattr(source, function, partial(fused, *FUSED[function]))


def step(model, inputs, mode):
    model.train(mode == "training")
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], foreach=True)
    if mode == "inference":
        inputs = inputs | {"decoder_input_ids": inputs["labels"]} if is_encoder_decoder(model) else inputs
        inputs = {name: value for name, value in inputs.items() if name != "labels"}
    Recorder.active = recorder = Recorder(model)
    with recorder, torch.set_grad_enabled(mode == "training"):
        output = model(**inputs)
        if mode == "training":
            loss = output[0] if "labels" in inputs else output[0].float().pow(2).mean()
            recorder.phase = "backward"
            loss.backward()
            recorder.phase = "optimizer"
            optimizer.step()
    recorder.paths.unhook()
    return recorder.paths.settled(recorder.ops)


def is_encoder_decoder(model):
    return getattr(model.config, "is_encoder_decoder", False)


def main(which, file):
    runs = {}
    for name, build in (ASIDE if which == "aside" else DEVELOPMENT).items():
        torch.manual_seed(0)
        with Hollow(), no_init_weights():
            model, inputs = build()
        fuse(model)
        for mode in ("inference", "training"):
            ops = step(model, inputs, mode)
            numbers = {op: number for number, op in enumerate(dict.fromkeys(ops))}
            runs[f"{name} {mode}"] = {"ops": list(numbers), "order": [numbers[op] for op in ops]}
    Path(file).write_bytes(gzip.compress(json.dumps(runs).encode(), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The true path of an op, from the names and classes of the modules that are running. It owes nothing to our rules.

Where the documented paths leave a choice, the truth lists each with "|": work between two towers or stages is
"Embedding|Head", and what a mixer does between its projections, its core aside, is the mixer's or its core's.
"""

import re
from dataclasses import dataclass

# By class.
BLOCK = re.compile(
    r"ResNet\w+NeckLayer|ConvNext(V2)?Layer|RegNet[XY]Layer|Bit\w+neckLayer|EfficientNetBlock|InvertedResidual|ResnetBlock2D"
)
LAYER = re.compile(
    r"(coder|Bert|Roberta|Electra|Data2Vec|Segformer|V2|ViT|IJepa|Beit|Swin|Dinov2)\w*Layer(Stable\w+)?$|Block$"
)
CONVOLUTIONS_OF_SOUND = re.compile(r"FeatureEncoder")
NOT_LAYER = re.compile(r"MoeBlock|ConvLayer")
SCOPES = {
    "Mixer": re.compile(r"Mixer$|MambaLayer$|DeltaNet$|ShortConv$"),
    "Attention": re.compile(r"(?<!LayerSelf)(?<!LayerCross)Attention$"),
    "MoE": re.compile(r"MoeBlock$|Mo[Ee]$|GptOssMLP"),
    "MLP": re.compile(r"MLP$|FeedForward$|MixFFN$|GLUMBConv$|ActDense$"),
}
NORM = re.compile(r"Norm")
PROJECTION = re.compile(r"Linear$|conv_(inverted|point) ")
# By the module's own name, or that of the module around it.
LOOSE_MLP = re.compile(r"(fc[12]|activation_fn|intermediate|output|proj_mlp|act_mlp|proj_out)\b")
PROJECTS_OUT = re.compile(
    r"(o_proj|out_proj|to_out\.0|to_add_out|(?<!intermediate.)dense|c_proj|\.o|[wW]o|down_proj|fc2|fc_out|4h_to_h"
    r"|output_linear|out_projection|conv_point|net\.2|w2|proj_out)$"
)
MATMUL = re.compile(r"(?<!su)mm$")
BETWEEN, OUTSIDE = "Embedding|Head", "outside"


@dataclass
class Call:
    name: str
    kind: str
    matmuls: int = 0
    """Those that the module ran itself."""
    has_projected_out: bool = False


class Paths:
    def __init__(self, model):
        self.calls, self.hooks = [], []
        for name, module in model.named_modules():
            call = name, type(module).__name__
            self.hooks.append(module.register_forward_pre_hook(lambda *_, call=call: self.calls.append(Call(*call))))
            self.hooks.append(module.register_forward_hook(lambda *_: self.calls.__delitem__(-1)))
        self.layers_begun, self.layer = 0, None

    def unhook(self):
        for hook in self.hooks:
            hook.remove()

    def of(self, op):
        for depth, call in enumerate(self.calls):
            is_block = BLOCK.search(call.kind)
            if is_block or (LAYER.search(call.kind) and not NOT_LAYER.search(call.kind)):
                self.layers_begun += call is not self.layer
                self.layer = call
                return "Block" if is_block else in_layer(op, call, self.calls[depth + 1 :])
        if any(CONVOLUTIONS_OF_SOUND.search(call.kind) for call in self.calls):
            return "Embedding|Block"
        return f"{OUTSIDE} {self.layers_begun}"

    def settled(self, ops):
        """Only at the end is it known which work came after the last layer."""
        ends = {f"{OUTSIDE} 0": "Embedding", f"{OUTSIDE} {self.layers_begun}": "Head"}
        return [(op, ends.get(path, BETWEEN) if OUTSIDE in path else path, *rest) for op, path, *rest in ops]


def in_layer(op, layer, calls):
    for depth, call in enumerate(calls):
        scope = next((scope for scope, kinds in SCOPES.items() if kinds.search(call.kind)), None)
        if scope:
            return INSIDE[scope](op, call, calls[depth + 1 :])
    if any(NORM.search(call.kind) for call in calls):
        # An adaptive norm projects its own scale and shift.
        return "Layer/Norm|Layer" if "Ada" in calls[0].kind and "norm" not in op else "Layer/Norm"
    if calls and LOOSE_MLP.match(calls[0].name.removeprefix(f"{layer.name}.")):
        return in_mlp(op, layer, calls)
    return "Layer"


def projection(scope, calls, into, out_of):
    """An adapter's work belongs to the projection that it adapts."""
    name = next((call.name for call in calls if PROJECTION.search(f"{call.name} {call.kind}")), None)
    if name is None:
        return None
    scope.has_projected_out = bool(PROJECTS_OUT.search(name))
    return out_of if scope.has_projected_out else into


def after_output(op, calls, scope):
    if any(NORM.search(call.kind) for call in calls):
        return "Layer/Norm"
    return "Layer" if op in ("add", "add_") else f"Layer|{scope}"


def in_attention(op, scope, calls):
    if path := projection(scope, calls, "Layer/Attention/QKV", "Layer/Attention/Output"):
        return path
    if scope.has_projected_out:
        return after_output(op, calls, "Layer/Attention|Layer/Attention/Output")
    if MATMUL.search(op) or re.search("scaled_dot|softmax", op):
        scope.matmuls += 1
        return "Layer/Attention/Core"
    # Written out, a core scales, masks and casts its scores, then lays out its result.
    return "Layer/Attention|Layer/Attention/Core" if scope.matmuls else "Layer/Attention"


def in_mixer(op, scope, calls):
    if path := projection(scope, calls, "Layer/Mixer/In", "Layer/Mixer/Output"):
        # Mamba projects again between its convolution and its scan.
        return "Layer/Mixer/In|Layer/Mixer/Core|Layer/Mixer" if calls[0].name.endswith(".x_proj") else path
    if MATMUL.search(op):
        return "Layer/Mixer/In|Layer/Mixer/Core|Layer/Mixer"
    return "Layer/Mixer/Core" if re.search("scan|delta_rule", op) else "Layer/Mixer|Layer/Mixer/Core"


def in_mlp(op, scope, calls):
    if path := projection(scope, calls, "Layer/MLP/Up", "Layer/MLP/Down"):
        # Where attention and MLP run side by side, one matmul may project both out.
        return f"{path}|Layer/Attention/Output" if calls[0].name.endswith(".proj_out") else path
    return after_output(op, calls, "Layer/MLP|Layer/MLP/Down") if scope.has_projected_out else "Layer/MLP/Activation"


def in_moe(op, scope, calls):
    name = calls[0].name.rpartition(".")[2] if calls else ""
    if name in ("gate", "router"):
        return "Layer/MoE/Router"
    if name == "shared_expert_gate":
        return "Layer/MoE/Experts|Layer/MoE/Combine|Layer/MoE/Router"
    if name.startswith("shared"):
        return "Layer/MoE/Experts"
    if MATMUL.search(op):
        scope.matmuls += 1
        return "Layer/MoE/Experts"
    if not scope.matmuls:
        return "Layer/MoE/Dispatch" if calls else "Layer/MoE/Router|Layer/MoE/Dispatch"
    return "Layer/MoE/Experts" if scope.matmuls == 1 else "Layer/MoE/Combine"


INSIDE = {"Mixer": in_mixer, "Attention": in_attention, "MoE": in_moe, "MLP": in_mlp}

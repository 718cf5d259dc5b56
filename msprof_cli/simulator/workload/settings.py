"""What a transformer job is asked to do, and the checks on that."""

from dataclasses import dataclass

from msprof_cli.errors import UsageError
from msprof_cli.simulator.workload.architecture import Architecture
from msprof_cli.simulator.workload.layout import MOST_RANKS, Layout

MODES = ("inference", "decode", "training")
# One step of every rank is held in memory, and any number of steps can follow.
_MOST_LAYER_CALLS, _MOST_LAYER_CALLS_ON_ALL_RANKS = 8192, 400_000


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    layout: Layout
    mode: str
    batch: int
    sequence: int
    microbatches: int
    dtype: str
    quantized: bool = False
    """W8A8: the layers' matmuls take int8 weights and activations. The router and the head do not."""
    schedule: str = "gpipe"
    recompute: bool = False
    routing_skew: float = 1
    """The tokens of the last rank in each expert group, over the group's mean."""
    graph: bool = False
    marks: bool = True
    """Whether the profile shows modules. Without them it also lacks a graph's capture, as if that came before it."""

    def __post_init__(self) -> None:
        self._check_mode()
        self._check_size()
        self._check_experts()

    def _check_mode(self) -> None:
        if self.mode not in MODES:
            raise UsageError(f"The mode must be one of {', '.join(MODES)}.")
        if self.training and self.quantized:
            raise UsageError("--quant w8a8 is for --mode inference or decode.")
        if not self.training and (self.recompute or self.schedule != "gpipe"):
            option = "--recompute" if self.recompute else f"--schedule {self.schedule}"
            raise UsageError(f"{option} concerns the backward pass, so it needs --mode training.")

    def _check_size(self) -> None:
        model, tp, pp = self.architecture, self.layout.tp, self.layout.pp
        layer_calls = model.layers * self.microbatches
        if model.heads % tp:
            raise UsageError(f"--tp {tp} does not divide the model's {model.heads} attention heads.")
        if pp > model.layers:
            raise UsageError(f"--pp {pp} is more than the model's {model.layers} layers.")
        if self.layout.ranks > MOST_RANKS:
            raise UsageError(f"{self.layout.ranks:,} ranks are more than the limit of {MOST_RANKS:,}.")
        if layer_calls > _MOST_LAYER_CALLS or layer_calls * self.layout.stage_size > _MOST_LAYER_CALLS_ON_ALL_RANKS:
            raise UsageError(
                f"One step is too large: layers x microbatches may be up to {_MOST_LAYER_CALLS:,}, and up to "
                f"{_MOST_LAYER_CALLS_ON_ALL_RANKS:,} times tp x dp. Use more --steps for a longer capture."
            )

    def _check_experts(self) -> None:
        model, ep = self.architecture, self.layout.ep
        if ep == 1:
            if self.routing_skew > 1:
                raise UsageError("--routing-skew overloads one rank of an expert group, so it needs --ep 2 or more.")
            return
        if not model.experts:
            raise UsageError("--ep needs a model with experts, such as qwen3-30b-a3b.")
        if model.layers <= model.dense_layers:
            raise UsageError(f"The model's first {model.dense_layers} layers have no experts, so --ep needs more.")
        if model.experts % ep:
            raise UsageError(f"--ep {ep} does not divide the model's {model.experts} experts.")
        if self.layout.stage_size % ep:
            raise UsageError(f"--ep {ep} does not divide tp x dp, which is {self.layout.stage_size}. Change --dp.")
        # A token never goes to one expert twice.
        if self.routing_skew > (most := min(ep, model.experts / model.active_experts)):
            raise UsageError(f"With this model and --ep {ep}, no rank can get more than --routing-skew {most:g}.")

    @property
    def training(self) -> bool:
        return self.mode == "training"

    @property
    def new_tokens(self) -> int:
        """In each sequence."""
        return 1 if self.mode == "decode" else self.sequence

    @property
    def tokens(self) -> int:
        """The new tokens of a microbatch."""
        return self.batch * self.new_tokens

    def layers_of(self, stage: int) -> range:
        layers, pp = self.architecture.layers, self.layout.pp
        return range(stage * layers // pp, (stage + 1) * layers // pp)

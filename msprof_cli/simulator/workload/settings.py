"""What a transformer job is asked to do, the checks on that, and the order of its passes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from msprof_cli.errors import UsageError
from msprof_cli.simulator.workload.architecture import Architecture
from msprof_cli.simulator.workload.layout import MOST_RANKS, Layout

# One step of every rank is held in memory, and any number of steps can follow.
_MOST_LAYER_CALLS, _MOST_LAYER_CALLS_ON_ALL_RANKS = 8192, 400_000


class Pass(NamedTuple):
    microbatch: int
    forward: bool


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    layout: Layout
    mode: Literal["inference", "decode", "training"] = "inference"
    batch: int = 1
    sequence: int = 2048
    microbatches: int = 1
    dtype: str = "bf16"
    quant: str | None = None
    """With `w8a8`, the layers' matmuls take int8 weights and activations. The router and the head do not."""
    schedule: str = "gpipe"
    recompute: bool = False
    routing_skew: float = 1
    """The tokens of the last rank in each expert group, over the group's mean."""
    graph: bool = False
    no_marks: bool = False
    """The profile then shows no modules. It also lacks a graph's capture, as if that came before it."""

    def __post_init__(self) -> None:
        self._check_mode()
        self._check_size()
        self._check_experts()

    def _check_mode(self) -> None:
        if self.training and self.quant:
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
        most = min(ep, model.experts / model.active_experts)
        if self.routing_skew > most:
            raise UsageError(f"With this model and --ep {ep}, no rank can get more than --routing-skew {most:g}.")

    @property
    def training(self) -> bool:
        return self.mode == "training"

    @property
    def new_tokens(self) -> int:
        """The tokens that a step works on in each sequence."""
        return 1 if self.mode == "decode" else self.sequence

    @property
    def tokens(self) -> int:
        """The new tokens of a microbatch."""
        return self.batch * self.new_tokens

    def layers_of(self, stage: int) -> range:
        layers, pp = self.architecture.layers, self.layout.pp
        return range(stage * layers // pp, (stage + 1) * layers // pp)

    def passes(self, stage: int) -> list[Pass]:
        """The order in which a pipeline stage takes its microbatches forward and backward."""
        forwards = [Pass(microbatch, forward=True) for microbatch in range(self.microbatches)]
        backwards = [Pass(microbatch, forward=False) for microbatch in range(self.microbatches)]
        if not self.training:
            return forwards
        if self.schedule == "gpipe":
            return forwards + backwards[::-1]
        # 1F1B: a stage runs ahead by one microbatch for each later stage, and then alternates.
        ahead = min(self.layout.pp - 1 - stage, self.microbatches)
        steady = [turn for pair in zip(forwards[ahead:], backwards, strict=False) for turn in pair]
        return forwards[:ahead] + steady + backwards[self.microbatches - ahead :]

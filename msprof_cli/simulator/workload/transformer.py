"""One step of a Llama-style transformer, cut up as Megatron and vLLM cut it."""

from dataclasses import dataclass

from msprof_cli.errors import UsageError
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.comm.fabric import Exchange
from msprof_cli.simulator.kernel import DTYPES, Tensor
from msprof_cli.simulator.workload import calls
from msprof_cli.simulator.workload.architecture import Architecture
from msprof_cli.simulator.workload.layout import MOST_RANKS, Layout
from msprof_cli.simulator.workload.program import FrameworkCall, Program, Recorder, communicate

MODES = ("inference", "decode", "training")
# One step of every rank is held in memory, and any number of steps can follow.
_MOST_LAYER_CALLS, _MOST_LAYER_CALLS_ON_ALL_RANKS = 8192, 400_000
# Weights, gradients, and the optimiser's fp32 copy and two moments.
_TRAINING_BYTES_A_PARAMETER = 16


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    layout: Layout
    mode: str
    batch: int
    sequence: int
    microbatches: int
    dtype: str

    def __post_init__(self) -> None:
        model, tp, pp = self.architecture, self.layout.tp, self.layout.pp
        layer_calls = model.layers * self.microbatches
        if self.mode not in MODES:
            raise UsageError(f"The mode must be one of {', '.join(MODES)}.")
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

    @property
    def training(self) -> bool:
        return self.mode == "training"

    @property
    def new_tokens(self) -> int:
        """In each sequence."""
        return 1 if self.mode == "decode" else self.sequence


def record_stages(chip: Chip, workload: Workload) -> tuple[list[Program], int]:
    """The program of each pipeline stage, and the most bytes of weights and optimiser state on one device."""
    stages = [_StageRecorder(chip, workload, at) for at in range(workload.layout.pp)]
    programs = [stage.step() for stage in stages]
    width = _TRAINING_BYTES_A_PARAMETER if workload.training else DTYPES[workload.dtype].width
    return programs, width * max(sum(stage.buckets) for stage in stages)


class _StageRecorder:
    def __init__(self, chip: Chip, workload: Workload, index: int) -> None:
        self.workload, self.model = workload, workload.architecture
        self.tp, self.dp, pp = workload.layout
        self.host = Recorder(chip, training=workload.training)
        self.first, self.last = index == 0, index == pp - 1
        self.layers = range(index * self.model.layers // pp, (index + 1) * self.model.layers // pp)
        self.x = Tensor((workload.batch * workload.new_tokens, self.model.hidden), workload.dtype)
        self.buckets: list[int] = []
        """The parameters of the embedding, of each layer and of the head."""

    def step(self) -> Program:
        """All microbatches go forward, then all go backward (GPipe)."""
        tapes = []
        for microbatch in range(self.workload.microbatches):
            self.hand_over("recv", "previous")
            self.forward(reduce_gradients=self.workload.training and self.dp > 1 and microbatch == 0)
            self.hand_over("send", "next")
            tapes.append(self.host.take_tape())
        if self.workload.training:
            for tape in reversed(tapes):
                self.hand_over("recv", "next")
                self.host.backward(tape)
                self.hand_over("send", "previous")
            with self.host.span("Optimizer.step#AdamW.step"):
                for parameters in self.buckets:
                    self.host.run(calls.adam(parameters))
        return self.host.finish()

    def hand_over(self, op: str, neighbour: str) -> None:
        if not (self.first if neighbour == "previous" else self.last):
            self.host.run(communicate(Exchange(op, neighbour, self.x.elements, self.x.dtype)))

    def forward(self, *, reduce_gradients: bool) -> None:
        self.buckets = []

        def bucket(parameters: int) -> None:
            # Gradients are reduced beside the rest of the backward pass. Only the last bucket has to be waited for.
            if reduce_gradients:
                exchange = Exchange("all_reduce", "dp", parameters, self.x.dtype, blocks_compute=not self.buckets)
                self.host.after_backward(communicate(exchange))
            self.buckets.append(parameters)

        vocabulary = self.shard(self.model.vocabulary)
        with self.host.module(f"{self.model.family}ForCausalLM"):
            with self.host.module(f"{self.model.family}Model"):
                if self.first:
                    bucket(vocabulary * self.model.hidden)
                    self.leaf("VocabParallelEmbedding", calls.embedding(self.x, vocabulary), reduces=True)
                for layer in self.layers:
                    sparse = self.model.experts > 0 and layer >= self.model.dense_layers
                    bucket(self.layer_parameters(sparse=sparse))
                    self.decoder_layer(sparse=sparse)
                if self.last:
                    bucket((vocabulary + 1) * self.model.hidden)
                    self.leaf("RMSNorm", calls.rms_norm(self.x))
            if self.last:
                self.head(vocabulary)

    def shard(self, width: int) -> int:
        return -(-width // self.tp)

    def heads_width(self, heads: int) -> int:
        return self.shard(heads) * self.model.head_size

    def layer_parameters(self, *, sparse: bool) -> int:
        model = self.model
        attention = 2 * self.heads_width(model.heads) + 2 * self.heads_width(model.kv_heads)
        router_and_experts = model.experts * (1 + 3 * self.shard(model.expert_intermediate))
        moe = router_and_experts + 3 * self.shard(model.shared_intermediate)
        mlp = moe if sparse else 3 * self.shard(model.intermediate)
        return model.hidden * (2 + attention + mlp)  # The 2 is the layer's norms.

    def all_reduce(self) -> list[FrameworkCall]:
        return [communicate(Exchange("all_reduce", "tp", self.x.elements, self.x.dtype))] if self.tp > 1 else []

    def leaf(self, name: str, *steps: calls.Step, reduces: bool = False) -> None:
        with self.host.module(name):
            for step in steps:
                self.host.run(*step)
            for call in self.all_reduce() if reduces else []:
                self.host.run(call)

    def reducing_gradient(self, step: calls.Step) -> calls.Step:
        """Where a whole input feeds split weights, the ranks must add up its gradient."""
        call, gradient = step
        return call, gradient._replace(calls=[*gradient.calls, *self.all_reduce()])

    def rows(self, width: int) -> Tensor:
        return calls.resized(self.x, self.x.shape[0], width)

    def decoder_layer(self, *, sparse: bool) -> None:
        with self.host.module(f"{self.model.family}DecoderLayer"):
            self.leaf("RMSNorm", calls.rms_norm(self.x))
            self.attention()
            self.host.run(*calls.add(self.x))
            self.leaf("RMSNorm", calls.rms_norm(self.x))
            if sparse:
                self.experts()
            else:
                self.mlp(self.model.intermediate)
            self.host.run(*calls.add(self.x))

    def attention(self) -> None:
        workload, model = self.workload, self.model
        queries, keys = self.heads_width(model.heads), self.heads_width(model.kv_heads)
        query = calls.resized(self.x, workload.new_tokens, workload.batch, queries)
        key = calls.resized(self.x, workload.sequence, workload.batch, keys)
        with self.host.module(f"{model.family}Attention"):
            self.leaf("QKVParallelLinear", self.reducing_gradient(calls.linear(self.x, queries + 2 * keys)))
            rotations = (calls.rotary(self.rows(width), model.head_size) for width in (queries, keys))
            self.leaf("RotaryEmbedding", *rotations)
            self.leaf("Attention", calls.attention(query, key, self.shard(model.heads)))
            self.leaf("RowParallelLinear", calls.linear(self.rows(queries), model.hidden), reduces=True)

    def mlp(self, intermediate: int) -> None:
        inner = self.rows(self.shard(intermediate))
        with self.host.module(f"{self.model.family}MLP"):
            self.leaf("MergedColumnParallelLinear", self.reducing_gradient(calls.linear(self.x, 2 * inner.shape[1])))
            self.leaf("SiluAndMul", calls.swiglu(inner))
            self.leaf("RowParallelLinear", calls.linear(inner, self.model.hidden), reduces=True)

    def experts(self) -> None:
        """Tokens spread evenly over the experts, and each expert is split over the tensor-parallel ranks."""
        model = self.model
        routed = calls.resized(self.x, self.x.shape[0] * model.active_experts, model.hidden)
        inner = calls.resized(self.x, routed.shape[0], self.shard(model.expert_intermediate))
        there, back = calls.routing(self.x, routed)
        with self.host.module(f"{model.family}SparseMoeBlock"):
            self.leaf("ReplicatedLinear", calls.linear(self.x, model.experts))
            self.leaf(
                "FusedMoE",
                calls.top_k(self.rows(model.experts), model.active_experts),
                self.reducing_gradient(there),
                calls.grouped_linear(routed, 2 * inner.shape[1], model.experts),
                calls.swiglu(inner),
                calls.grouped_linear(inner, model.hidden, model.experts),
                back,
                reduces=True,
            )
            if model.shared_intermediate:
                self.mlp(model.shared_intermediate)

    def head(self, vocabulary: int) -> None:
        if self.workload.training:
            self.leaf("ParallelLMHead", self.reducing_gradient(calls.linear(self.x, vocabulary)))
            self.leaf("CrossEntropyLoss", calls.cross_entropy(self.rows(vocabulary)))
            return
        last_tokens = calls.resized(self.x, self.workload.batch, self.model.hidden)
        logits = calls.resized(self.x, self.workload.batch, vocabulary * self.tp)
        with self.host.module("ParallelLMHead"):
            self.host.run(*calls.linear(last_tokens, vocabulary))
            if self.tp > 1:
                self.host.run(communicate(Exchange("all_gather", "tp", logits.elements, logits.dtype)))
        with self.host.module("Sampler"):
            self.host.run(calls.arg_max(logits))

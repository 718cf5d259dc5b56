"""One step of a Llama-style transformer, cut up as Megatron and vLLM cut it."""

from functools import partial

from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.comm.fabric import Exchange
from msprof_cli.simulator.kernel import Tensor
from msprof_cli.simulator.workload import calls
from msprof_cli.simulator.workload.calls import Step
from msprof_cli.simulator.workload.program import Gradient, Program, Recorder, communicate
from msprof_cli.simulator.workload.settings import Pass, Workload
from msprof_cli.simulator.workload.shares import Parameters, Share


def record_stages(chip: Chip, workload: Workload, *, busy: bool = False) -> list[Program]:
    """The program of each pipeline stage. With `busy`, for the ranks that uneven routing overloads."""
    return [_StageRecorder(chip, Share(workload, busy), at).step() for at in range(workload.layout.pp)]


class _StageRecorder:
    def __init__(self, chip: Chip, share: Share, index: int) -> None:
        self.share, self.workload = share, share.workload
        self.host = Recorder(chip, training=self.workload.training, marks=not self.workload.no_marks)
        self.model, self.layout = self.workload.architecture, self.workload.layout
        self.x = Tensor((self.workload.tokens, self.model.hidden), self.workload.dtype)
        self.index, self.first, self.last = index, index == 0, index == self.layout.pp - 1
        self.reducing: set[str] = set()
        """The groups that already have a bucket of gradients."""

    def step(self) -> Program:
        order, tapes = self.workload.passes(self.index), {}
        for before, now in zip([None, *order], order, strict=False):
            self.hand_over(before, now)
            if now.forward:
                self.forward(reduce_gradients=self.workload.training and now.microbatch == order[-1].microbatch)
                tapes[now.microbatch] = self.host.take_tape()
            else:
                self.host.backward(tapes.pop(now.microbatch))
        self.hand_over(order[-1], None)
        if self.workload.training:
            with self.host.span("Optimizer.step#AdamW.step"):
                for parameters in self.share.buckets(self.index):
                    self.host.run(calls.adam(sum(parameters)))
        return self.host.finish()

    def hand_over(self, done: Pass | None, coming: Pass | None) -> None:
        """Send the result of one pass, and receive the input of the next."""
        moves = []
        if done:
            moves.append(("send", "next" if done.forward else "previous"))
        if coming:
            moves.append(("recv", "previous" if coming.forward else "next"))
        # Two stages that swap an activation for a gradient must not both send first.
        if moves == [("send", "previous"), ("recv", "previous")]:
            moves.reverse()
        for op, neighbour in moves:
            if not (self.first if neighbour == "previous" else self.last):
                self.host.run(communicate(Exchange(op, neighbour, self.x.elements, self.x.dtype)))

    def forward(self, *, reduce_gradients: bool) -> None:
        def bucket(parameters: Parameters) -> None:
            if reduce_gradients:
                self.reduce_after_backward(parameters)

        vocabulary = self.share.shard(self.model.vocabulary)
        with self.host.module(f"{self.model.family}ForCausalLM"):
            with self.host.module(f"{self.model.family}Model"):
                if self.first:
                    bucket(self.share.embedding)
                    self.leaf("VocabParallelEmbedding", calls.embedding(self.x, vocabulary), reduces=True)
                for index in self.workload.layers_of(self.index):
                    bucket(self.share.layer(index))
                    if self.workload.recompute:
                        self.host.checkpoint(partial(self.decoder_layer, index))
                    else:
                        self.decoder_layer(index)
                if self.last:
                    bucket(self.share.head)
                    self.leaf("RMSNorm", calls.rms_norm(self.x))
            if self.last:
                self.head(vocabulary)

    def reduce_after_backward(self, parameters: Parameters) -> None:
        """Gradients are reduced beside the rest of the backward pass. Only a group's last bucket is waited for."""
        spread = parameters.routed if self.layout.ep > 1 else 0
        for group, elements in (("dp", sum(parameters) - spread), ("edp", spread)):
            if elements and self.layout.grid(group).width > 1:
                exchange = Exchange("all_reduce", group, elements, self.x.dtype, group not in self.reducing)
                self.host.after_backward(communicate(exchange))
                self.reducing.add(group)

    def head(self, vocabulary: int) -> None:
        if self.workload.training:
            self.leaf("ParallelLMHead", self.reducing_gradient(calls.linear(self.x, vocabulary)))
            self.leaf("CrossEntropyLoss", calls.cross_entropy(self.rows(vocabulary)))
            return
        last_tokens = calls.resize(self.x, self.workload.batch, self.model.hidden)
        logits = calls.resize(self.x, self.workload.batch, vocabulary * self.layout.tp)
        self.leaf("ParallelLMHead", calls.linear(last_tokens, vocabulary), *self.across_tp("all_gather", logits))
        self.leaf("Sampler", (calls.arg_max(logits), None))

    def rows(self, width: int) -> Tensor:
        return calls.resize(self.x, self.x.shape[0], width)

    def across_tp(self, op: str, whole: Tensor) -> list[Step]:
        return [(communicate(Exchange(op, "tp", whole.elements, whole.dtype)), None)] if self.layout.tp > 1 else []

    def leaf(self, name: str, *steps: Step, reduces: bool = False) -> None:
        if reduces:
            steps = (*steps, *self.across_tp("all_reduce", self.x))
        with self.host.module(name):
            for step in steps:
                self.host.run(*step)

    def reducing_gradient(self, step: Step, whole: Tensor | None = None, op: str = "all_reduce") -> Step:
        """Where a whole input feeds split work, the ranks must put its gradient together."""
        call, gradient = step
        if gradient:
            exchanges = [exchange for exchange, _ in self.across_tp(op, whole or self.x)]
            gradient = gradient._replace(calls=[*gradient.calls, *exchanges])
        return call, gradient

    def linear(self, x: Tensor, width: int, experts: int = 0) -> list[Step]:
        if self.workload.quant:
            return calls.int8_linear(x, width, experts)
        return [calls.grouped_linear(x, width, experts) if experts else calls.linear(x, width)]

    def column_parallel(self, name: str, x: Tensor, width: int) -> None:
        *before, product = self.linear(x, width)
        self.leaf(name, *before, self.reducing_gradient(product, x))

    def row_parallel(self, depth: int) -> None:
        self.leaf("RowParallelLinear", *self.linear(self.rows(depth), self.model.hidden), reduces=True)

    def decoder_layer(self, index: int) -> None:
        with self.host.module(f"{self.model.family}DecoderLayer"):
            self.leaf("RMSNorm", calls.rms_norm(self.x))
            with self.host.module(f"{self.model.family}Attention"):
                if self.model.kv_rank:
                    self.latent_attention()
                else:
                    self.attention()
                self.row_parallel(self.share.heads_width(self.model.heads))
            self.host.run(*calls.add(self.x))
            self.leaf("RMSNorm", calls.rms_norm(self.x))
            if self.model.is_sparse(index):
                self.sparse_block()
            else:
                self.mlp(self.model.intermediate)
            self.host.run(*calls.add(self.x))

    def core(self, queries: int, keys: int, values: int) -> Step:
        """From the widths of a token's query, key and value."""
        workload = self.workload
        query = calls.resize(self.x, workload.new_tokens, workload.batch, queries)
        key, value = (calls.resize(self.x, workload.sequence, workload.batch, width) for width in (keys, values))
        return calls.attention(query, key, value, self.share.shard(self.model.heads))

    def rotate(self, size: int, *widths: int) -> None:
        self.leaf("RotaryEmbedding", *(calls.rotary(self.rows(width), size) for width in widths))

    def attention(self) -> None:
        queries, keys = self.share.heads_width(self.model.heads), self.share.heads_width(self.model.kv_heads)
        self.column_parallel("QKVParallelLinear", self.x, queries + 2 * keys)
        self.rotate(self.model.head_size, queries, keys)
        self.leaf("Attention", self.core(queries, keys, keys))

    def latent_attention(self) -> None:
        model, heads = self.model, self.share.shard(self.model.heads)
        queries, cached = heads * (model.key_size + model.rope_size), model.kv_rank + model.rope_size
        self.leaf("ReplicatedLinear", *self.linear(self.x, model.query_rank + cached))
        if model.query_rank:
            self.leaf("RMSNorm", calls.rms_norm(self.rows(model.query_rank)))
        self.column_parallel("ColumnParallelLinear", self.rows(model.query_rank or model.hidden), queries)
        latent = self.rows(model.kv_rank)
        self.leaf("RMSNorm", calls.rms_norm(latent))
        if self.workload.mode != "decode":
            self.column_parallel("ColumnParallelLinear", latent, heads * (model.key_size + model.head_size))
            self.rotate(model.rope_size, heads * model.rope_size, model.rope_size)
            self.leaf("Attention", self.core(queries, queries, heads * model.head_size))
            return
        # Decoding leaves the cache compressed, and applies its up-projections to the query and the result instead.
        # The values are part of the keys, so they have no bytes of their tokens.
        self.rotate(model.rope_size, heads * model.rope_size, model.rope_size)
        self.leaf(
            "Attention",
            calls.linear_by_head(self.rows(model.key_size), model.kv_rank, heads),
            self.core(heads * cached, cached, 0),
            calls.linear_by_head(latent, model.head_size, heads),
        )

    def mlp(self, intermediate: int) -> None:
        width = self.share.shard(intermediate)
        with self.host.module(f"{self.model.family}MLP"):
            self.column_parallel("MergedColumnParallelLinear", self.x, 2 * width)
            self.leaf("SiluAndMul", calls.swiglu(self.rows(width)))
            self.row_parallel(width)

    def sparse_block(self) -> None:
        model, share = self.model, self.share
        tokens = calls.resize(self.x, share.routed_tokens, model.hidden)
        choice = calls.top_k(calls.resize(tokens, share.routed_tokens, model.experts), model.active_experts)
        there, back = calls.routing(
            tokens, calls.resize(tokens, share.routed_tokens * model.active_experts, model.hidden)
        )
        with self.host.module(f"{model.family}SparseMoeBlock"):
            self.leaf("ReplicatedLinear", calls.linear(self.x, model.experts))
            if self.layout.ep == 1:
                self.leaf("FusedMoE", choice, self.reducing_gradient(there), *self.experts(), back, reduces=True)
            else:
                with self.host.module("FusedMoE"):
                    self.host.run(*choice)
                    self.experts_elsewhere(there, back)
            if model.shared_intermediate:
                self.mlp(model.shared_intermediate)

    def experts(self) -> list[Step]:
        share, hidden = self.share, self.model.hidden
        routed, inner = (calls.resize(self.x, share.expert_rows, width) for width in (hidden, share.expert_width))
        up, down = self.linear(routed, 2 * share.expert_width, share.experts), self.linear(inner, hidden, share.experts)
        return [*up, calls.swiglu(inner), *down]

    def experts_elsewhere(self, there: Step, back: Step) -> None:
        # Each round of an all-to-all lasts as long as its largest message, so all ranks take the busiest one's size.
        elements = Share(self.workload, busy=True).expert_rows * self.model.hidden
        call = communicate(Exchange("all_to_all", "ep", elements, self.x.dtype))
        exchange = call, Gradient("AllToAllBackward0", [call])
        self.leaf("TokenDispatcher", self.reducing_gradient(there, op="all_gather"), exchange)
        self.leaf("GroupedMLP", *self.experts())
        self.leaf("TokenCombiner", exchange, back, *self.across_tp("all_gather", self.x))

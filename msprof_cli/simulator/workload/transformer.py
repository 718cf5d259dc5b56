"""One step of a Llama-style transformer, cut up as Megatron and vLLM cut it."""

from functools import partial

from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.comm.fabric import Exchange
from msprof_cli.simulator.workload import calls
from msprof_cli.simulator.workload.layers import LayerRecorder
from msprof_cli.simulator.workload.program import Program, Recorder, communicate
from msprof_cli.simulator.workload.schedule import Pass, passes
from msprof_cli.simulator.workload.settings import Workload
from msprof_cli.simulator.workload.shares import Parameters, Share


def record_stages(chip: Chip, workload: Workload, *, busy: bool = False) -> list[Program]:
    """The program of each pipeline stage. With `busy`, for the ranks that uneven routing overloads."""
    return [_StageRecorder(chip, Share(workload, busy), at).step() for at in range(workload.layout.pp)]


class _StageRecorder(LayerRecorder):
    def __init__(self, chip: Chip, share: Share, index: int) -> None:
        super().__init__(Recorder(chip, training=share.workload.training, marks=share.workload.marks), share)
        self.index, self.first, self.last = index, index == 0, index == self.layout.pp - 1
        self.reducing: set[str] = set()
        """The groups that already have a bucket of gradients."""

    def step(self) -> Program:
        order, tapes = passes(self.workload, self.index), {}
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
        moves = [("send", "next" if done.forward else "previous")] if done else []
        moves += [("recv", "previous" if coming.forward else "next")] if coming else []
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
        last_tokens = calls.resized(self.x, self.workload.batch, self.model.hidden)
        logits = calls.resized(self.x, self.workload.batch, vocabulary * self.layout.tp)
        with self.host.module("ParallelLMHead"):
            self.host.run(*calls.linear(last_tokens, vocabulary))
            for call in self.across_tp("all_gather", logits):
                self.host.run(call)
        with self.host.module("Sampler"):
            self.host.run(calls.arg_max(logits))

"""One rank's share of a model: its widths, tokens and parameters, and the memory that those need."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from msprof_cli.simulator.kernel import DTYPES
from msprof_cli.simulator.workload.settings import Workload

# Weights, gradients, the optimiser's two fp32 moments, and its fp32 copy of 16-bit weights.
_TRAINING_BYTES_A_PARAMETER = 16


class Parameters(NamedTuple):
    plain: int
    """Embeddings, norms, routers and the head, which are never quantised."""
    linear: int = 0
    routed: int = 0
    """The parameters of the routed experts."""


@dataclass(frozen=True)
class Share:
    workload: Workload
    busy: bool = False
    """Whether this is the rank that uneven routing overloads."""

    def shard(self, width: int) -> int:
        return -(-width // self.workload.layout.tp)

    def heads_width(self, heads: int) -> int:
        return self.shard(heads) * self.workload.architecture.head_size

    @property
    def experts(self) -> int:
        return self.workload.architecture.experts // self.workload.layout.ep

    @property
    def expert_width(self) -> int:
        """Under expert parallelism an expert is whole. Otherwise each is split over the tensor-parallel ranks."""
        width = self.workload.architecture.expert_intermediate
        return width if self.workload.layout.ep > 1 else self.shard(width)

    @property
    def routed_tokens(self) -> int:
        """Tensor-parallel ranks hold the same tokens, so each dispatches only a part."""
        return self.shard(self.workload.tokens) if self.workload.layout.ep > 1 else self.workload.tokens

    @property
    def expert_rows(self) -> int:
        """The rows that its experts receive. What the busy rank does not take is spread evenly."""
        skew, ep = self.workload.routing_skew, self.workload.layout.ep
        load = skew if self.busy or ep == 1 else (ep - skew) / (ep - 1)
        return max(1, round(load * self.routed_tokens * self.workload.architecture.active_experts))

    @property
    def embedding(self) -> Parameters:
        model = self.workload.architecture
        return Parameters(self.shard(model.vocabulary) * model.hidden)

    @property
    def head(self) -> Parameters:
        """It includes the final norm."""
        return Parameters(self.embedding.plain + self.workload.architecture.hidden)

    def layer(self, index: int) -> Parameters:
        model = self.workload.architecture
        norms = 2 * model.hidden + model.query_rank + model.kv_rank
        if not model.is_sparse(index):
            return Parameters(norms, self._attention() + 3 * model.hidden * self.shard(model.intermediate))
        return Parameters(
            norms + model.hidden * model.experts,
            self._attention() + 3 * model.hidden * self.shard(model.shared_intermediate),
            3 * model.hidden * self.experts * self.expert_width,
        )

    def _attention(self) -> int:
        model = self.workload.architecture
        if not model.kv_rank:
            return 2 * model.hidden * (self.heads_width(model.heads) + self.heads_width(model.kv_heads))
        down = model.hidden * (model.query_rank + model.kv_rank + model.rope_size)
        query = (model.query_rank or model.hidden) * (model.key_size + model.rope_size)
        key_and_value = model.kv_rank * (model.key_size + model.head_size)
        return down + self.shard(model.heads) * (query + key_and_value + model.head_size * model.hidden)

    def buckets(self, stage: int) -> list[Parameters]:
        """The parameters of the stage's embedding, layers and head."""
        buckets = [self.layer(index) for index in self.workload.layers_of(stage)]
        if stage == 0:
            buckets.insert(0, self.embedding)
        if stage == self.workload.layout.pp - 1:
            buckets.append(self.head)
        return buckets


class Footprint(NamedTuple):
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    kv_cache_bytes: int
    activations_bytes: int


def footprint(workload: Workload) -> Footprint:
    """The memory of the fullest device, without workspaces, communication buffers or fragmentation."""
    return max((_of_stage(Share(workload, busy=True), stage) for stage in range(workload.layout.pp)), key=sum)


def _of_stage(share: Share, stage: int) -> Footprint:
    workload, width = share.workload, DTYPES[share.workload.dtype].width
    buckets = share.buckets(stage)
    parameters, plain = sum(map(sum, buckets)), sum(bucket.plain for bucket in buckets)
    weights = width * plain + (1 if workload.quant else width) * (parameters - plain)
    activations = width * _activations(share, stage)
    if workload.training:
        return Footprint(weights, weights, _TRAINING_BYTES_A_PARAMETER * parameters - 2 * weights, 0, activations)
    model = workload.architecture
    # Every tensor-parallel rank keeps the whole of a latent cache.
    a_token = model.kv_rank + model.rope_size or 2 * share.heads_width(model.kv_heads)
    tokens = workload.batch * workload.microbatches * workload.sequence
    return Footprint(weights, 0, 0, width * a_token * tokens * len(workload.layers_of(stage)), activations)


def _activations(share: Share, stage: int) -> int:
    """In elements. Training keeps each layer's for every microbatch in flight, and inference one layer's at a time."""
    workload, model = share.workload, share.workload.architecture
    layers = [_layer_activations(share, index) for index in workload.layers_of(stage)]
    is_last = stage == workload.layout.pp - 1
    if not workload.training:
        return max(*layers, workload.batch * model.vocabulary if is_last else 0)
    logits = workload.tokens * share.shard(model.vocabulary) if is_last else 0
    in_flight = max(accumulate(1 if turn.forward else -1 for turn in workload.passes(stage)))
    if workload.recompute:
        return in_flight * (len(layers) * workload.tokens * model.hidden + logits) + max(layers)
    return in_flight * (sum(layers) + logits)


def _layer_activations(share: Share, index: int) -> int:
    """What its backward pass needs: the inputs of its norms, matmuls, attention and activation."""
    model = share.workload.architecture
    attention = 2 * share.heads_width(model.heads) + 2 * share.heads_width(model.kv_heads)
    if model.kv_rank:
        heads = 2 * share.shard(model.heads) * (model.key_size + model.rope_size + model.head_size)
        attention = heads + 2 * (model.query_rank + model.kv_rank)
    sparse = model.is_sparse(index)
    mlp = 3 * share.shard(model.shared_intermediate if sparse else model.intermediate)
    experts = share.expert_rows * (2 * model.hidden + 3 * share.expert_width) if sparse else 0
    return share.workload.tokens * (4 * model.hidden + attention + mlp) + experts

"""The memory that a job needs on its fullest device, without workspaces, communication buffers or fragmentation."""

from typing import NamedTuple

from msprof_cli.simulator.kernel import DTYPES
from msprof_cli.simulator.workload.schedule import most_in_flight, passes
from msprof_cli.simulator.workload.settings import Workload
from msprof_cli.simulator.workload.shares import Share

# Weights, gradients, the optimiser's two fp32 moments, and its fp32 copy of 16-bit weights.
_TRAINING_BYTES_A_PARAMETER = 16


class Footprint(NamedTuple):
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    kv_cache_bytes: int
    activations_bytes: int


def footprint(workload: Workload) -> Footprint:
    return max((_of_stage(Share(workload, busy=True), stage) for stage in range(workload.layout.pp)), key=sum)


def _of_stage(share: Share, stage: int) -> Footprint:
    workload, width = share.workload, DTYPES[share.workload.dtype].width
    buckets = share.buckets(stage)
    parameters, plain = sum(map(sum, buckets)), sum(bucket.plain for bucket in buckets)
    weights = width * plain + (1 if workload.quantized else width) * (parameters - plain)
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
        return max(*layers, is_last * workload.batch * model.vocabulary)
    logits = is_last * workload.tokens * share.shard(model.vocabulary)
    in_flight = most_in_flight(passes(workload, stage))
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
    experts = sparse * share.expert_rows * (2 * model.hidden + 3 * share.expert_width)
    return share.workload.tokens * (4 * model.hidden + attention + mlp) + experts

"""One rank's share of a model: its widths, tokens and parameters."""

from dataclasses import dataclass
from typing import NamedTuple

from msprof_cli.simulator.workload.settings import Workload


class Parameters(NamedTuple):
    plain: int
    """Never quantised: embeddings, norms, routers and the head."""
    linear: int = 0
    routed: int = 0
    """In the routed experts."""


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
        """With the final norm."""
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
        layers = [self.layer(index) for index in self.workload.layers_of(stage)]
        return [self.embedding] * (stage == 0) + layers + [self.head] * (stage == self.workload.layout.pp - 1)

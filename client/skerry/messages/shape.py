"""A model's sizes, as the planner needs them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelShape:
    """From a probe on a worker, since reading a config needs torch."""

    model_type: str
    splittable: bool
    """Whether the runtime has the family's recipe for tensor, pipeline and sequence parallelism."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    tied: bool
    max_positions: int | None
    """The longest sample that the model can take, where its positions are a table."""
    parameters: int
    """All of them, a tied matrix counted once."""
    layer_query_parameters: int
    """Of one layer: the query and output projections, which are split by query heads."""
    layer_kv_parameters: int
    """Of one layer: the key and value projections."""
    layer_mlp_parameters: int
    """Of one layer: what is split along the MLP's width."""
    layer_replicated_parameters: int
    """Of one layer: norms and output biases, which each rank of a tensor group holds whole."""
    position_parameters: int
    """A table of positions, whole on the first stage."""
    kept_hidden: float = 4
    """This and the next three: the tensors of each width that a layer keeps for backward."""
    kept_query: float = 2
    kept_kv: float = 2
    kept_mlp: float = 2
    caps_scores: bool = False
    caps_logits: bool = False
    attention_dropout: bool = False
    eager_attention: bool = False
    """Whether the model has only its own attention, which keeps every score."""

    def flops_per_token(self, seq_len: int) -> float:
        """Forward and backward, with causal attention over a whole sample and nothing redone."""
        lookups = self.position_parameters + (0 if self.tied else self.vocab * self.hidden)
        attention = self.layers * self.heads * self.head_dim * seq_len
        return 6.0 * (self.parameters - lookups + attention)

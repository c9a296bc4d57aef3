"""Which of a layer's experts a rank holds."""

from skerry.plan import Degrees
from skerry.rules.ranges import ceil_div, share


def held_experts(experts: int, degrees: Degrees, tensor_index: int, data_index: int) -> slice:
    """Tensor x expert ranks divide them whole, and an expert group's runs follow each other."""
    index = tensor_index * degrees.expert + data_index % degrees.expert
    return share(experts, index, degrees.tensor * degrees.expert)


def most_held(experts: int, degrees: Degrees) -> int:
    return ceil_div(experts, degrees.tensor * degrees.expert)


def even_arrivals(tokens: int, top_k: int, experts: int, held: int) -> int:
    """Under an even load, the most of one rank's tokens that choose among `held` experts."""
    return min(tokens, ceil_div(tokens * top_k * held, experts))

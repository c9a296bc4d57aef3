"""From a spec, a model's shape and a cluster to a plan. Pure: no Ray, no torch, no clock."""

from skerry.messages.shape import ModelShape
from skerry_service.planning.blocks import by_address, idle
from skerry_service.planning.facts import Speeds
from skerry_service.planning.imagined import imagined_nodes, imagined_plan, link_speed
from skerry_service.planning.planner import plan, rehearsed
from skerry_service.planning.refusals import Shortage

__all__ = [
    "ModelShape",
    "Shortage",
    "Speeds",
    "by_address",
    "idle",
    "imagined_nodes",
    "imagined_plan",
    "link_speed",
    "plan",
    "rehearsed",
]

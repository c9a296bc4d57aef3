"""From a spec, a model's shape and a cluster to a plan. Pure: no Ray, no torch, no clock."""

from skerry.messages.shape import ModelShape
from skerry_service.planning.blocks import by_address, device_speeds, idle
from skerry_service.planning.exact import may_shard_all
from skerry_service.planning.hardware import Speeds
from skerry_service.planning.imagined import imagined_nodes, imagined_plan, link_speed
from skerry_service.planning.planner import plan, rehearsed
from skerry_service.planning.refusals import Shortage

__all__ = [
    "ModelShape",
    "Shortage",
    "Speeds",
    "by_address",
    "device_speeds",
    "idle",
    "imagined_nodes",
    "imagined_plan",
    "link_speed",
    "may_shard_all",
    "plan",
    "rehearsed",
]

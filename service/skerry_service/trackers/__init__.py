"""Sending jobs' stored events on to MLflow, Weights & Biases and a webhook."""

from skerry_service.trackers.courier import Couriers
from skerry_service.trackers.offer import offer

__all__ = ["Couriers", "offer"]

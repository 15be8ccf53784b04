"""Chooses among a backend's schedules by timing them, and remembers the choices."""

from .operations import Layer, Stage
from .session import autotune, on_change, schedule_for

__all__ = ["Layer", "Stage", "autotune", "on_change", "schedule_for"]

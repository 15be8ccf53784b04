"""Choose among a backend's schedules by timing them, and remember the choices."""

from .layer import Layer
from .session import autotune, on_change, schedule_for

__all__ = ["Layer", "autotune", "on_change", "schedule_for"]

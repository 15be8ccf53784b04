"""Choose among a backend's schedules by timing them, and remember the choices."""

from .session import autotune, on_change, schedule_for

__all__ = ["autotune", "on_change", "schedule_for"]

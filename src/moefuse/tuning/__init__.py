"""Schedules and tile sizes, as pure functions of a problem's shape and the device."""

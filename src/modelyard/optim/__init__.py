"""Optimisers, schedules and weight averaging. Private."""

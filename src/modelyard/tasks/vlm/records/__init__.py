"""Conversations on disk: their formats, their media, and how sets of them are mixed."""

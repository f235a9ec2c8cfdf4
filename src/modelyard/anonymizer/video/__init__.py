"""Hiding people throughout a video."""

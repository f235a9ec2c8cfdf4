"""Checking the outputs on a page, and correcting them from it."""

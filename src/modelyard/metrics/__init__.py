"""Metrics whose states add up over batches and ranks. Private."""

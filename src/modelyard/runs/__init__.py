"""The run folder: checkpoints, weights, the metric log and the report. Private."""

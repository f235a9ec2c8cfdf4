"""Heads on frozen features, which cross-validation chooses and fits."""

"""DeepPrivacy2's checkpoints, read as generators of this task."""

"""DeepPrivacy2, whose configs are Python."""

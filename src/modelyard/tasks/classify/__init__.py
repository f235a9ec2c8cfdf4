"""Image classification. Private."""

"""Model Garden's image classifier."""

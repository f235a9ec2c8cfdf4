"""Model Garden's multitask experiments."""

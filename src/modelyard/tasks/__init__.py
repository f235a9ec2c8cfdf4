"""What can be trained, one package each. Private."""

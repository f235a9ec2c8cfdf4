"""The anonymize command."""

"""Replacing people with generated ones."""

"""Anonymising people: the generator that repaints them, and in `cover` the anonymiser."""

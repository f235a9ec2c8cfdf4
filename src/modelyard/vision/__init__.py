"""Backbones, views of images and solved heads, which several tasks share. Private."""

"""MindSpeed-MM."""

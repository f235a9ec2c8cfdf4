"""Differentially private training: DP-SGD, on Opacus' gradient rules and accountant."""

"""Diffusion operators on image embeddings."""

"""Sweeps: a recipe or a substrate run over a grid of settings and seeds."""

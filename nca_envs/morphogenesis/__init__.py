"""Envs in which cells grow and repair a target shape."""

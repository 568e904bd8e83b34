"""Stable-Baselines3 components other than BraiNCA."""

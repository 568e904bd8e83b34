"""Adapters from a batch of episodes to the env APIs of Gymnasium, Stable-Baselines3 and PettingZoo."""

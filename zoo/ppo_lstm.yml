# RL Baselines3 Zoo hyperparameters for RecurrentPPO. docs/guides/policies.md has the commands.

CartPole-v1:
  policy: nca_policies.RecurrentBraiNCAPolicy
  policy_kwargs: "dict(region_size=2)"
  n_envs: 32
  n_timesteps: 10240
  n_steps: 8
  batch_size: 128
  n_epochs: 3
  gamma: 0.98
  gae_lambda: 0.9
  learning_rate: lin_0.001

# RL Baselines3 Zoo hyperparameters for DQN. docs/guides/policies.md has the commands.

NCA/Surgeon-v0: &mlp
  policy: MlpPolicy
  n_envs: 8
  n_timesteps: 16000
  buffer_size: 50000
  learning_starts: 1000
  train_freq: 1
  batch_size: 64
  gamma: 0.7
  target_update_interval: 400
  exploration_fraction: 0.5
  exploration_final_eps: 0.1
  learning_rate: lin_0.0005

NCA/SubstrateAttack-v0:
  <<: *mlp
  # The Zoo evaluates this as an expression in its own namespace, so Soap needs `__import__`.
  policy_kwargs: "dict(optimizer_class=__import__('nca_policies').Soap)"
  # Actions have no effect once the damage budget is spent. The Zoo's evaluation env keeps the full time limit.
  env_kwargs: {max_episode_steps: 16}
  n_timesteps: 24000
  batch_size: 128
  learning_rate: lin_0.002

CartPole-v1:
  <<: *mlp
  policy: nca_policies.BraiNCADQNPolicy
  policy_kwargs: "dict(region_size=2)"
  n_timesteps: 24000
  n_steps: 10
  gamma: 0.99
  target_update_interval: 800
  exploration_fraction: 0.3
  learning_rate: lin_0.001

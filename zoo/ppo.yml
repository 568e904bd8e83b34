# RL Baselines3 Zoo hyperparameters for PPO. docs/guides/policies.md has the commands, and docs/results/rl-zoo.md the
# results. The Zoo evaluates `policy_kwargs` as an expression in its own namespace, so Soap needs `__import__`.

# On the ids that start from a seed cell, a rollout is whole episodes, so an update sees both growth and overgrowth.
NCA/Grow-v0: &grid
  policy: nca_policies.GridPolicy
  policy_kwargs: "dict(optimizer_class=__import__('nca_policies').Soap)"
  normalize: "dict(norm_obs=False, norm_reward=True)"
  n_envs: 4
  n_timesteps: 10240
  n_steps: 64
  batch_size: 64
  n_epochs: 1
  gamma: 0.5
  gae_lambda: 0.5
  learning_rate: lin_0.001

NCA/Regrow-v0:
  <<: *grid
  n_envs: 1
  n_timesteps: 5120
  n_steps: 256

NCA/Morph-v0:
  <<: *grid
  n_envs: 2
  n_timesteps: 11520
  n_steps: 192

NCA/Pattern-v0:
  <<: *grid
  policy_kwargs: "dict(log_std_init=-2, optimizer_class=__import__('nca_policies').Soap)"
  n_timesteps: 5600
  n_steps: 35
  batch_size: 35
  gamma: 0

NCA/Maze-v0:
  <<: *grid
  policy_kwargs: "dict(log_std_init=-3, optimizer_class=__import__('nca_policies').Soap)"
  n_envs: 16
  n_timesteps: 20480
  n_steps: 16
  gamma: 0

# These two ids learn only on a small grid. The Zoo does not pass `env_kwargs` to its evaluation env, so a run that
# reaches an evaluation, by default at 25,000 steps, also needs them as --env-kwargs.
NCA/Regenerate-v0: &small_grid
  <<: *grid
  env_kwargs: {target_size: 6, grid_size: 8, channels: 4}
  n_envs: 16
  n_timesteps: 24576
  n_steps: 32
  batch_size: 128
  gamma: 0

NCA/Persist-v0:
  <<: *small_grid
  n_envs: 4
  n_steps: 128

NCA/Substrate-v1: &mlp
  policy: MlpPolicy
  policy_kwargs: "dict(log_std_init=-0.7, activation_fn=nn.ReLU)"
  normalize: "dict(norm_obs=False, norm_reward=True)"
  n_envs: 16
  n_timesteps: 40960
  n_steps: 64
  batch_size: 256
  n_epochs: 4
  gamma: 0.9
  gae_lambda: 0.8
  learning_rate: lin_0.002

NCA/Surgeon-v0:
  <<: *mlp
  policy_kwargs: "dict(net_arch=[48, 48], activation_fn=nn.ReLU)"
  n_timesteps: 20480
  n_steps: 32
  batch_size: 128
  n_epochs: 3
  gae_lambda: 0.6
  ent_coef: 0.01
  learning_rate: lin_0.001

NCA/Substrate-v0:
  <<: *mlp
  policy: nca_policies.BraiNCAPolicy
  policy_kwargs: "dict(region_size=2, log_std_init=-1)"
  n_envs: 8
  n_timesteps: 15360
  batch_size: 128
  gae_lambda: 0.9
  learning_rate: lin_0.0015

LunarLander-v3:
  policy: nca_policies.BraiNCAPolicy
  policy_kwargs: "dict(region_size=2)"
  n_envs: 8
  n_timesteps: 81920
  n_steps: 256
  batch_size: 128
  n_epochs: 4
  gamma: 0.99
  gae_lambda: 0.95
  learning_rate: lin_0.001

# RL Baselines3 Zoo hyperparameters for SAC. docs/guides/policies.md has the commands.

NCA/Substrate-v0:
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[64, 64])"
  n_envs: 4
  n_timesteps: 8000
  buffer_size: 100000
  learning_starts: 1000
  batch_size: 128
  gamma: 0.8
  tau: 0.05
  ent_coef: 0.003
  learning_rate: 0.002

Pendulum-v1:
  policy: nca_policies.BraiNCASACPolicy
  policy_kwargs: "dict(region_size=2)"
  n_timesteps: 4000
  buffer_size: 100000
  batch_size: 64
  gamma: 0.98
  tau: 0.02
  learning_rate: 0.001

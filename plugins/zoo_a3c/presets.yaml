CartPole-v1:
  steps: 250_000
  n_envs: 16
  learning_rate: 1e-3..0
  critic_learning_rate: 5e-3..0
  entropy_bonus: 0.01

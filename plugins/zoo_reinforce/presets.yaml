CartPole-v1:
  steps: 150_000
  n_envs: 16
  learning_rate: 3e-3..0

FrozenLake-v1:
  steps: 40_000
  embedding: 8

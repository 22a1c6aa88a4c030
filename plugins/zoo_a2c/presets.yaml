CartPole-v1:
  steps: 100_000
  rollout_steps: 32
  learning_rate: 1e-3..0
  critic_learning_rate: 5e-3..0
  entropy_bonus: 0.01

FrozenLake-v1:
  steps: 40_000
  embedding: 8
  entropy_bonus: 0.01

Pendulum-v1:
  steps: 6_500
  warmup_steps: 500
  hidden: [64, 64]
  learning_rate: 1e-2..0
  gamma: 0.98
  tau: 0.05
  reward_scale: 1

Pendulum-v1:
  steps: 4_400
  warmup_steps: 400
  hidden: [64, 64]
  learning_rate: 6e-3..5e-4
  gamma: 0.98
  tau: 0.04

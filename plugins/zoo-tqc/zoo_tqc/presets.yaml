Pendulum-v1:
  steps: 10_000
  hidden: [64, 64]
  learning_rate: 3e-3
  gamma: 0.98
  tau: 0.02
  # The loss pairs every quantile with every target, so compiling repays even a short run.
  engine: compiled

Pendulum-v1:
  steps: 10_000
  hidden: [64, 64]
  learning_rate: 3e-3..0
  gamma: 0.98
  tau: 0.02
  reward_scale: 1

PendulumNoVelocity-v1:
  steps: 20_000
  recurrent: true
  burn_in: 3
  state_size: 32
  hidden: [64, 64]
  learning_rate: 3e-3..0
  gamma: 0.98
  tau: 0.02
  final_episodes: 100
  reward_scale: 1

CartPole-v1:
  steps: 20_000
  hidden: [64, 64]
  n_step: 4
  updates_per_step: 0.5

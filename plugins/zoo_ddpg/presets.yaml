Pendulum-v1:
  steps: 12_800
  n_envs: 16
  warmup_steps: 2_000
  warmup_hold: 5
  updates_per_step: 0.125
  hidden: [64, 64]
  learning_rate: 5e-3..0
  critic_learning_rate: 1.5e-2..0
  gamma: 0.98
  n_step: 3
  tau: 0.1
  target_noise: 0.1
  reward_scale: 1

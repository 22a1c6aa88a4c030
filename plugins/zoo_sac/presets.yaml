# These presets were tuned on the plain form of the algorithm.
Pendulum-v1, BipedalWalker-v3, HalfCheetah-v5:
  layer_norm: false
  average_actor: false
  normalize_rewards: false
  replay_recency: 0
  batch_size: 128
  n_step: 1
  warmup_hold: 1
  policy_delay: 1
  temperature: 0.2
  entropy_per_dimension: -1

Pendulum-v1:
  steps: 12_800
  n_envs: 16
  warmup_steps: 2_000
  warmup_hold: 5
  updates_per_step: 0.15
  hidden: [64, 64]
  learning_rate: 6e-3..0
  critic_learning_rate: 1.5e-2..0
  gamma: 0.98
  n_step: 2
  tau: 0.15
  temperature: 0.1
  reward_scale: 1

MountainCarContinuous-v0:
  steps: 30_000
  warmup_steps: 10_000
  warmup_hold: 20  # Only long action repeats build the momentum to reach the goal.
  updates_per_step: 0.5
  hidden: [64, 64]
  gamma: 0.999
  n_step: 10

BipedalWalker-v3:
  steps: 500_000
  n_envs: 4
  warmup_steps: 10_000
  updates_per_step: 0.33
  learning_rate: 1.5e-3..0
  gamma: 0.98
  n_step: 3
  tau: 0.02
  temperature: 0.02
  reward_clip: 10  # At the full cost of a fall, it learns a slow, cautious gait.
  reward_scale: 1
  observation_scaling: plain

HalfCheetah-v5:
  steps: 1_000_000
  n_envs: 4
  warmup_steps: 20_000
  updates_per_step: 0.25
  batch_size: 256
  activation: silu
  learning_rate: 1.5e-3..1e-4
  tau: 0.02
  target_entropy: -9
  reward_scale: 1
  observation_scaling: plain

# These presets were tuned on the plain form of the algorithm.
FrozenLake-v1, Taxi-v4:
  layer_norm: false
  average_actor: false
  normalize_rewards: false
  replay_recency: 0
  warmup_steps: 1_000
  warmup_hold: 1

CartPole-v1:
  steps: 50_000
  hidden: [64, 64]
  n_envs: 16
  warmup_steps: 2_000
  updates_per_step: 0.1
  learning_rate: 3e-3..0
  gamma: 0.995
  n_step: 20
  tau: 0.1
  huber_delta: 100

Acrobot-v1:
  steps: 100_000
  n_envs: 8
  warmup_steps: 8_000
  warmup_hold: 5
  epsilon: 0.3..0.05
  n_step: 3
  tau: 0.05
  huber_delta: 10

MountainCar-v0:
  steps: 120_000
  n_envs: 8
  warmup_steps: 30_000
  warmup_hold: 20  # Only long action repeats build the momentum to reach the goal.
  learning_rate: 3e-3..0
  activation: silu
  gamma: 0.995
  epsilon: 0.1..0
  n_step: 3
  tau: 0.05
  huber_delta: 10

# With no hidden layer, the network is a Q-table.
FrozenLake-v1:
  steps: 60_000
  hidden: []
  n_envs: 8
  updates_per_step: 0.0625
  batch_size: 256
  learning_rate: 1e-2..0
  epsilon: 1..0.2@0.5
  n_step: 1
  tau: 0.2

Taxi-v4:
  steps: 100_000
  action_mask: true
  hidden: []
  n_envs: 16
  updates_per_step: 0.03125
  batch_size: 256
  learning_rate: 0.2..0
  epsilon: 1..0.2@0.5
  n_step: 1
  tau: 0.5
  huber_delta: 100
  reward_scale: 1

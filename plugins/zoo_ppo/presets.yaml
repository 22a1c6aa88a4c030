# These presets were tuned on the plain form of the algorithm.
? CartPole-v1, Acrobot-v1, MountainCar-v0, Pendulum-v1, MountainCarContinuous-v0, LunarLander*-v3, BipedalWalker-v3,
  HalfCheetah-v5, Walker2d-v5, Hopper-v5
: kl_penalty: 0
  gamma: 0.99
  initial_std: 0.5

CartPole-v1:
  steps: 32_768
  n_envs: 32
  rollout_steps: 32
  batch_size: 256
  epochs: 4
  gamma: 0.995  # A horizon long enough to penalise a slow drift off the track.
  gae_lambda: 0.97
  learning_rate: 5e-3..0

Acrobot-v1:
  steps: 400_000
  n_envs: 32
  rollout_steps: 128
  batch_size: 512
  epochs: 8
  gae_lambda: 0.9
  learning_rate: 3e-3..0

MountainCar-v0:
  steps: 800_000
  n_envs: 32
  rollout_steps: 64
  batch_size: 512
  epochs: 8
  gae_lambda: 0.9
  entropy_bonus: 0.05..0  # With less exploration, many runs converge to a slower policy.
  learning_rate: 5e-3..0

Pendulum-v1:
  steps: 100_000
  n_envs: 16
  rollout_steps: 128
  batch_size: 256
  gamma: 0.95
  learning_rate: 3e-3..0
  initial_std: 1

MountainCarContinuous-v0:
  steps: 20_000
  n_envs: 2
  rollout_steps: 500
  gamma: 0.999
  gae_lambda: 0.98
  learning_rate: 3e-3..0
  initial_std: 3  # Saturates the action often enough to reach the goal.

LunarLander*-v3:
  steps: 500_000
  n_envs: 16
  rollout_steps: 256
  batch_size: 512
  epochs: 10
  gamma: 0.997
  gae_lambda: 0.98
  entropy_bonus: 0.005
  learning_rate: 3e-3..0
  initial_std: 0.7
  observation_scaling: plain

LunarLanderContinuous-v3:
  steps: 900_000

BipedalWalker-v3:
  steps: 2_500_000
  n_envs: 32
  rollout_steps: 256
  batch_size: 512
  gamma: 0.999
  initial_std: 0.7
  observation_scaling: plain

HalfCheetah-v5:
  steps: 1_000_000
  n_envs: 16
  rollout_steps: 64
  batch_size: 256
  hidden: [128, 128]
  activation: silu
  gamma: 0.98
  gae_lambda: 0.9
  learning_rate: 5e-4..0
  initial_std: 0.4
  observation_scaling: plain

Walker2d-v5:
  steps: 1_000_000
  n_envs: 16
  rollout_steps: 128
  batch_size: 256
  learning_rate: 5e-4..0
  observation_scaling: plain

Hopper-v5:
  steps: 1_000_000
  n_envs: 16
  rollout_steps: 128
  batch_size: 256
  gamma: 0.993
  learning_rate: 5e-4..0
  initial_std: 0.8  # With less noise, some runs learn to stand still.
  observation_scaling: plain

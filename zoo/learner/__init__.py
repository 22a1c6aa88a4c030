"""The `Learner` base class, optimisers and target networks."""

"""Every saved format: agents, model cards, run directories, checkpoints and metrics."""

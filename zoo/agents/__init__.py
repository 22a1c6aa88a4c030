"""Trained agents: acting, evaluation, playback and video."""

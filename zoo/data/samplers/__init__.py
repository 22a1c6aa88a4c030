"""Samplers: what each update learns from."""

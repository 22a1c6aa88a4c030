"""Plugins, their settings and their presets. Importing this layer loads neither torch nor Gymnasium."""

"""Locating agents, locally or on the Hugging Face Hub, and pushing and pulling them."""

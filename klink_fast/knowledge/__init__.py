"""Prompts, the language model that encodes them, and its cache."""

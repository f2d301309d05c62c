"""Implementations of the scoring and sampling protocols: local transformers models, and OpenAI-compatible servers."""

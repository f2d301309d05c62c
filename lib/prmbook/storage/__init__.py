"""Readers of run directories, in the current format and in earlier ones."""

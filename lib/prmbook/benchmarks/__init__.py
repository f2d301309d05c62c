"""Baselines, checkpoints and processes for the speed notebook. No study uses them."""

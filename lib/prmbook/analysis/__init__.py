"""Load stored results, and compute their tables and statistics. No module here imports torch."""

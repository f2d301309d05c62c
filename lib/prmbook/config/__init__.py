"""The schema of a study file, and its loader. Nothing here downloads, hashes or executes a contract."""

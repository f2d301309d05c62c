"""Forward passes over a prefix tree: scheduling, the KV cache, attention kernels, quantization and adapters."""

"""Files, caches, the hub and tokenizers: helpers that every layer above the configuration uses."""

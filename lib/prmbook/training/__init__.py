"""LoRA training: examples, batches, losses, the trainable model and the trainer."""

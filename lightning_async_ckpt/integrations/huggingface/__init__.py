"""The adapters for Hugging Face's Trainer and Accelerate."""

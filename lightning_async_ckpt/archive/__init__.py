"""The zip container of `torch.save`, written and read without torch."""

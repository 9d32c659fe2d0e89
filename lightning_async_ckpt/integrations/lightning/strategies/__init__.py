"""The Trainer's strategies that write to local paths themselves."""

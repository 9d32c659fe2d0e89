"""The adapter for Lightning's Trainer and Fabric, in both `lightning` and `pytorch_lightning`."""

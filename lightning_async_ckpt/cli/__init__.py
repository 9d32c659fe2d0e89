"""The `lightning-async-ckpt` command. Only `export` and `bench` import torch."""

"""`torch.distributed.checkpoint`'s layout, written through the saver and read from any store."""

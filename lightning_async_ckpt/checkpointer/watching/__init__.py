"""What a run tells its owner while it trains: the heartbeat, goodput, and hangs."""

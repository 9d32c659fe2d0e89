"""Choose and load the newest good state, from the store or the nodes' tiers."""

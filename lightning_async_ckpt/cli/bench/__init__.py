"""Train one model under each checkpointer, and measure what a checkpoint costs."""

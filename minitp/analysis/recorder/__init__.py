"""Record the steps that a function enqueues on every rank, and the order among them, without running any."""

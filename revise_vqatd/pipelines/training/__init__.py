"""Training on Ray Train and DeepSpeed. `job.train` is the way in."""

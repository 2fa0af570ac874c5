"""The training loop: the trainer with its hooks, the runner, and the inner loop that runs the steps."""

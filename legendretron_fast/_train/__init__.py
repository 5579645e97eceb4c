"""What the estimator and the commands train with: the loop, named losses and metrics."""

"""Where the learned losses' parameters start."""

"""What every layer shares: checks, shapes, layouts and probes of torch's state."""

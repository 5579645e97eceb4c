"""A DataFrame as features: the kind of each column, and its encoding. See docs/estimator.md."""

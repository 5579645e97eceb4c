"""The loss modules. The package itself exports them."""

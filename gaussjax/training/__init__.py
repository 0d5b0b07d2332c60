"""Parameters without constraints, and ways to fit them."""

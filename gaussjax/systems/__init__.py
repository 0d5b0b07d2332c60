"""Linear-Gaussian maps, and chains of them."""

"""The two forms of a Gaussian, their divergences, and Bayes' rule on their parameters."""

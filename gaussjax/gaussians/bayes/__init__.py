"""Bayes' rule from its three sides: the joint root, the precision, and least squares."""

"""Keeps the result files in docs/results/, and makes the performance pages and the README's figures from them."""

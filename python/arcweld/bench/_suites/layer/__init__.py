"""The layer ops."""

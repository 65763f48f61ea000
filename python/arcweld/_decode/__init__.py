"""The ops that a serving engine runs for every token."""

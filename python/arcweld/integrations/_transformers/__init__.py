"""The parts of `arcweld.integrations.transformers`. Unlike it, they import transformers."""

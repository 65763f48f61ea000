"""Mixture of experts: the routing plan, dispatch and combine, and the experts' products."""

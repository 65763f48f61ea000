"""What the head and the losses share."""

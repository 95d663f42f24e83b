"""The gradient of each example's own loss, whole or clipped and summed."""

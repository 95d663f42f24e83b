"""What a loss may change, and the check of its gradients."""

"""What a private step computes: clipped sums, noise and noisy statistics."""

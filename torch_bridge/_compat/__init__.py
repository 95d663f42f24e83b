"""Every private name of torch's that we use, and every patch that we apply."""

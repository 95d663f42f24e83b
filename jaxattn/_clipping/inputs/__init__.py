"""Takes the caller's parameters, batch and loss apart, and checks them."""

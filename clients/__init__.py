"""The client side of the Flower app."""

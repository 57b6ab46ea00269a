"""The server side of the Flower app."""

"""The privacy plan, its accounting and its randomness. Private."""

"""The privacy plan, its accounting and randomness, ledgers and the secure sum. Private."""

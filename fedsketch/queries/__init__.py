"""What a client computes on its data. Each query is a sum to which a unit adds a bounded vector. Private."""

"""What a run shows and stores: progress, TensorBoard events, the summary and the privacy statement. Private."""

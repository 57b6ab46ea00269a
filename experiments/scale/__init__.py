"""One client-level private job on Flower, on pfl and on the local engine."""

"""The engine for organisations that do not trust the server: gRPC with mutual TLS (docs/deployment.md). Private."""

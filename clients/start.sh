#!/usr/bin/env bash
# Runs the SuperNode of DIR. LOCAL_PORT is on loopback, for its own processes; nodes on one machine need one each.
set -euo pipefail
usage="usage: start.sh DIR HOST:PORT [LOCAL_PORT]"
cd "${1:?$usage}"
export FLWR_HOME=$PWD/flower FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
export FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1
exec flower-supernode --superlink "${2:?$usage}" --root-certificates ca.crt --auth-supernode-private-key key \
  --node-config node.toml --host 127.0.0.1 --port "${3:-9094}"

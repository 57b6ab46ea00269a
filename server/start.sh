#!/usr/bin/env bash
# Runs the SuperLink, with TLS, for registered nodes only. It listens on loopback unless BIND is 0.0.0.0.
set -euo pipefail
cd "${1:?usage: start.sh DIR [BIND]}"
export FLWR_HOME=$PWD/flower FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
export FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1
exec flower-superlink --host "${2:-127.0.0.1}" --port "$(<port)" --database "$PWD/state.db" --enable-supernode-auth \
  --ssl-ca-certfile "$PWD/ca.crt" --ssl-certfile "$PWD/server.crt" --ssl-keyfile "$PWD/server.key"

#!/usr/bin/env bash
# Makes the folder of node INDEX of COUNT: its key, the server's authority, and a config to edit.
set -euo pipefail
usage="usage: init.sh DIR CA_CERTIFICATE INDEX COUNT"
dir=${1:?$usage} authority=${2:?$usage} index=${3:?$usage} count=${4:?$usage}
umask 077
openssl x509 -in "$authority" -noout -fingerprint -sha256
mkdir "$dir" # a key that is already registered is never replaced
cp "$authority" "$dir/ca.crt"
cd "$dir"
ssh-keygen -q -t ecdsa -b 384 -N "" -C "" -f key
cat >node.toml <<END
# Relative paths start in this folder.
partition-id = $index
num-partitions = $count
task = "csv"
data-dir = "data"
schema = "schema.toml" # or the public table that the server derives it from, with label
ledger = "own.ledger"
END
echo "Give $PWD/key.pub to the server, and edit $PWD/node.toml"

#!/usr/bin/env bash
# Makes the SuperLink's folder: a certificate authority, a certificate for HOST, and what `flwr` needs to reach it.
set -euo pipefail
dir=${1:?usage: init.sh DIR HOST [PORT]} host=${2:?usage: init.sh DIR HOST [PORT]} port=${3:-8000}
umask 077
mkdir "$dir" # an authority that nodes already trust is never replaced
cd "$dir"

if [[ $host =~ ^[0-9.]+$ ]]; then name=IP:$host; else name=DNS:$host; fi
new=(openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-384 -nodes -days 825)
"${new[@]}" -subj "/CN=fedsketch authority" -keyout ca.key -out ca.crt \
  -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
# The SuperLink's own processes reach it on loopback.
"${new[@]}" -subj "/CN=SuperLink" -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key \
  -addext "subjectAltName=$name,IP:127.0.0.1" -addext extendedKeyUsage=serverAuth

echo "$port" >port
mkdir flower
cat >flower/config.toml <<END
[superlink]
default = "own"

[superlink.own]
address = "127.0.0.1:$port"
root-certificates = '''$PWD/ca.crt'''
END
echo "Give $PWD/ca.crt to each node, and the address $host:$port"

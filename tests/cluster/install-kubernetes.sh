#!/usr/bin/env bash
# Installs what the Kubernetes and Docker testbed runs on. Needs root, Debian 12 and micromamba.
# Programs that Debian lacks go to .tools/kubernetes. A second call finds nothing to do.
set -euo pipefail
tools=$(realpath "$(dirname "$0")/../..")/.tools/kubernetes
debian=(conntrack containerd containernetworking-plugins docker.io gcc iproute2 iptables libc6-dev
  mmdebstrap openssl procps runc)
conda=(coredns etcd kubernetes-{client,node,server}=1.34)

missing=()
for package in "${debian[@]}"; do
  [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
apt=(apt-get -qq -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3)
# The base image is built from the mirror that apt's lists name, so they are needed either way.
if ((${#missing[@]})) || [ -z "$(apt-get indextargets)" ]; then
  "${apt[@]}" update
  DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends "${missing[@]}"
fi

if [ "$(cat "$tools/.installed" 2>/dev/null)" != "${conda[*]}" ]; then
  rm -rf "$tools"
  micromamba create --quiet --yes --prefix "$tools" --override-channels -c conda-forge "${conda[@]}"
  echo "${conda[*]}" >"$tools/.installed"
fi

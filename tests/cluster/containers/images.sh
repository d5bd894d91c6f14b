#!/usr/bin/env bash
# Usage: images.sh STATE_DIR PYTHON STORE_IMAGE
# Builds the project's Dockerfile as localhost/elastic-launcher:test, and gives the kubelet all that the
# tests run. The testbed can pull nothing, so the images beneath are made here from Debian and pip.
set -euo pipefail
state=$(realpath "${1:?state dir}") python=${2:?python} store=${3:?store image}
project=$(realpath "$(dirname "$0")/../../..")
images=$state/images
mkdir -p "$images"
. "$state/env"

make_base() {
  [ ! -f "$images/base.tar" ] || return 0
  local suite mirror
  suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
  mirror=$(apt-get indextargets --format '$(REPO_URI)' "Release: $suite" | sed -n 1p)
  # The torch wheel does not bundle libstdc++.
  unshare --mount mmdebstrap --quiet --variant=essential --format=tar --aptopt='Acquire::Retries "3"' \
    --include=python3,python3-venv,passwd,libstdc++6,tini,libibverbs1,ibverbs-providers \
    "$suite" "$images/base.part" "${mirror:?run apt-get update}"
  mv "$images/base.part" "$images/base.tar"
}

make_wheelhouse() {
  "$python" - "$project/pyproject.toml" >"$images/requirements.txt" <<'PYTHON'
import sys, tomllib
file = tomllib.load(open(sys.argv[1], "rb"))
print(*file["build-system"]["requires"], *file["project"]["dependencies"], sep="\n")
for extra in ("recipes", "streaming"):
    print(*file["project"]["optional-dependencies"][extra], sep="\n")
PYTHON
  # For the base image's Python, which is Debian's.
  "$python" -m pip download --quiet --dest "$images/wheels" --only-binary :all: \
    --python-version "$(/usr/bin/python3 -c 'import platform; print(platform.python_version())')" \
    --constraint "$project/constraints.txt" --requirement "$images/requirements.txt"
}

make_pause() {
  # PID 1 of every pod. It gets only the signals that it handles, and reaps orphans as the real one does.
  gcc -static -Os -x c -o "$images/pause" - <<'C'
#include <signal.h>
#include <unistd.h>
static void quit(int s) { _exit(0); }
int main(void) { signal(SIGTERM, quit); signal(SIGINT, quit); signal(SIGCHLD, SIG_IGN); for (;;) pause(); }
C
}

has() { docker image inspect "$1" >/dev/null 2>&1; }

make_base & base=$!
make_wheelhouse
make_pause
wait $base

has localhost/pause:test ||
  tar -C "$images" -c pause | docker import -c 'ENTRYPOINT ["/pause"]' - localhost/pause:test
has localhost/base:test ||
  docker import -c 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' "$images/base.tar" localhost/base:test
if ! has "$store"; then
  mkdir -p "$images/store"
  cp "$(command -v minio)" "$images/store/"
  printf 'FROM localhost/base:test\nCOPY minio /usr/bin/\n' | docker build --quiet -t "$store" -f - "$images/store"
fi

in-cluster "$python" -m http.server --bind "$CLUSTER_HOST_IP" --directory "$images/wheels" 8080 2>/dev/null &
trap "kill $!" EXIT
DOCKER_BUILDKIT=1 docker build --network host -t localhost/elastic-launcher:test \
  --build-arg BASE_IMAGE=localhost/base:test --build-arg SYSTEM_PACKAGES= \
  --build-arg PIP_NO_INDEX=1 --build-arg "PIP_FIND_LINKS=http://$CLUSTER_HOST_IP:8080" \
  --build-arg "PIP_TRUSTED_HOST=$CLUSTER_HOST_IP" "$project"

docker save localhost/pause:test "$store" localhost/elastic-launcher:test | ctr -n k8s.io images import -

# Gives the tests a Docker engine, a registry's program, and a base image that is made on the spot.
# Source it from bash. An engine that it started stops, and its data goes, when the shell exits.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Each argument is COMMAND:PACKAGE or FILE:PACKAGE.
install_missing() {
    local pair packages=()
    for pair in "$@"; do
        command -v "${pair%%:*}" >/dev/null || [ -e "${pair%%:*}" ] || packages+=("${pair#*:}")
    done
    if [ ${#packages[@]} -gt 0 ]; then
        as_root apt-get update -qq
        as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
    fi
}

# Only unpacked, since installing the package would start a registry that listens on every address.
unpack_registry() {
    command -v docker-registry >/dev/null && return
    as_root apt-get update -qq
    (cd "$ENGINE_HOME" && apt-get download -qq docker-registry && dpkg -x docker-registry_*.deb registry)
    export PATH="$PATH:$ENGINE_HOME/registry/usr/bin"
}

stop_engine() {
    local pid
    docker rmi "$REPROMATRIX_BASE_IMAGE" >/dev/null 2>&1 || true
    if pid=$(as_root cat "$ENGINE_HOME/pid" 2>/dev/null); then
        as_root kill "$pid"
        timeout 60 tail --pid="$pid" -f /dev/null || true
    fi
    # The engine can leave its default network namespace mounted.
    as_root umount "$ENGINE_HOME/exec/netns/default" 2>/dev/null || true
    as_root rm -rf --one-file-system "$ENGINE_HOME" || true
}

# A second engine with --bridge=none would delete the first one's bridge.
machine_has_engine() {
    [ -e /sys/class/net/docker0 ] && as_root docker info >/dev/null 2>&1
}

start_engine() {
    install_missing dockerd:docker.io docker:docker.io mmdebstrap:mmdebstrap catatonit:catatonit \
        /usr/share/keyrings/debian-archive-keyring.gpg:debian-archive-keyring
    ENGINE_HOME=$(mktemp -d)
    trap stop_engine EXIT
    unpack_registry
    export REPROMATRIX_BASE_IMAGE="repromatrix-test-base:$$"

    if machine_has_engine; then
        echo "This machine's own engine is used, which needs you in its group." >"$ENGINE_HOME/log"
    else
        export DOCKER_HOST="unix://$ENGINE_HOME/docker.sock"
        # With these flags the engine makes no bridge, and no firewall rule.
        as_root dockerd --data-root "$ENGINE_HOME/data" --exec-root "$ENGINE_HOME/exec" \
            --pidfile "$ENGINE_HOME/pid" --host "$DOCKER_HOST" --group "$(id -gn)" \
            --bridge=none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false \
            >"$ENGINE_HOME/log" 2>&1 &
    fi
    as_root mmdebstrap --quiet --variant=minbase bookworm "$ENGINE_HOME/base.tar"
    if ! timeout 60 bash -c 'until docker info >/dev/null 2>&1; do sleep 1; done'; then
        cat "$ENGINE_HOME/log" >&2
        echo "The Docker engine does not answer." >&2
        return 1
    fi
    docker import "$ENGINE_HOME/base.tar" "$REPROMATRIX_BASE_IMAGE" >/dev/null
}

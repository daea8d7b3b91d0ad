#!/bin/bash
# What runs on each machine. `ray up` runs install, and then head or worker. On the head, wait
# returns once the other machines have joined, and redis restarts Redis.
set -euo pipefail
cd ~
source ~/warmfleet/configs/read-env.sh
read_env ~/.warmfleet.env
export PATH=~/warmfleet-venv/bin:$PATH:~/warmfleet/.venv/redis/bin
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://
export RAY_enable_autoscaler_v2=0 # The newer autoscaler stalls on machines reached over ssh.
export RAY_worker_niceness=0      # At Ray's 15, any other busy process starves the replicas.
# Each request logs a line, and Ray rotates a replica's log only if this is set.
export RAY_ROTATION_MAX_BYTES=${RAY_ROTATION_MAX_BYTES:-67108864}
ulimit -Sn hard                   # Each stream holds sockets, and a login gets only 1,024 files.
ray_port=6381                     # Ray's default is 6379, which any system Redis has taken.
redis_port=6380

install_warmfleet() {
    # A warmfleet that was installed some other way is left alone.
    if [ ! -d ~/warmfleet-venv ] && command -v warmfleet >/dev/null; then return; fi
    [ -x ~/warmfleet-venv/bin/pip ] ||
        ~/warmfleet/scripts/make-venv ~/warmfleet-venv python3.12 python3.11 python3.13
    # The machine may yet serve on its CPU, so what a GPU worker would lack is only a warning.
    ~/warmfleet-venv/bin/python ~/warmfleet/scripts/prepare_gpu.py --warn || true
    rm -rf ~/warmfleet/build # setuptools would reuse the files of the version before.
    ~/warmfleet-venv/bin/pip install --constraint ~/warmfleet/constraints.txt ~/warmfleet
    # Ray's own commands over ssh look for `ray` on PATH.
    grep -qs warmfleet-venv ~/.bashrc || echo 'PATH=~/warmfleet-venv/bin:$PATH' >>~/.bashrc
}

# Trimmed as cluster/environment.py trims it, and escaped for a string in redis.conf.
redis_password() {
    if [[ ${WARMFLEET_REDIS_PASSWORD-} = *[![:space:]]* ]]; then
        printf '%s\n' "$WARMFLEET_REDIS_PASSWORD"
    elif [ -n "${WARMFLEET_REDIS_PASSWORD_FILE-}" ]; then
        cat "${WARMFLEET_REDIS_PASSWORD_FILE/#\~/$HOME}"
    fi | LC_ALL=C sed -E 's/^(\xEF\xBB\xBF)?\s*//; s/\s+$//; /^$/d; s/[\\"]/\\&/g' | grep -a . ||
        { echo "WARMFLEET_REDIS_PASSWORD is missing from ~/.warmfleet.env." >&2 && exit 1; }
}

redis_listens() { (: </dev/tcp/127.0.0.1/$redis_port) 2>/dev/null; }

# The pid file outlives a crash or a reboot, so the process must also be in Redis's folder.
redis_runs() { [ "/proc/$(cat ~/warmfleet-redis/redis.pid 2>/dev/null)/cwd" -ef ~/warmfleet-redis ]; }

redis_has_ended() { ! redis_runs; }

await_redis() {
    for _ in {1..600}; do
        "$1" && return
        sleep 0.1
    done
    echo "Redis did not $2 within a minute. ~/warmfleet-redis/redis.log ends:" >&2
    tail -n 5 ~/warmfleet-redis/redis.log >&2
    exit 1
}

# A restart keeps the data, and takes up a new password.
restart_redis() {
    local password
    password=$(redis_password)
    if redis_runs; then
        kill "$(cat ~/warmfleet-redis/redis.pid)"
        await_redis redis_has_ended stop
    elif redis_listens; then
        echo "Port $redis_port is taken, so no Redis is started. The fleet will use what is there." >&2
        return
    fi
    ~/warmfleet/scripts/install-redis
    mkdir -p -m 700 ~/warmfleet-redis
    cat >~/warmfleet-redis/redis.conf <<END
port $redis_port
requirepass "$password"
appendonly yes
save ""
dir "$HOME/warmfleet-redis"
logfile redis.log
pidfile redis.pid
daemonize yes
END
    "$(command -v redis-server || command -v valkey-server)" ~/warmfleet-redis/redis.conf
    await_redis redis_listens start
}

# A cold or busy machine can miss one of Ray's fixed timeouts, and the head gives a machine one try.
restart_ray() {
    for _ in 1 2 3; do
        ray stop
        ray start "$@" && return
    done
    return 1
}

case ${1-} in
install) install_warmfleet ;;
redis) restart_redis ;;
wait) python3 ~/warmfleet/configs/wait_for_nodes.py ;;
head)
    restart_redis
    restart_ray --head --port $ray_port --autoscaling-config ~/ray_bootstrap_config.yaml
    ;;
worker) restart_ray --address "$RAY_HEAD_IP:$ray_port" ;;
*) echo "usage: node.sh install | head | worker | wait | redis" >&2 && exit 2 ;;
esac

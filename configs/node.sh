#!/bin/bash
# What `ray up` runs on each machine: node.sh install | head | worker.
set -euo pipefail
cd ~
set -a
source <(sed 's/^\xEF\xBB\xBF//; s/\r$//' ~/.warmfleet.env)
set +a
export PATH=~/warmfleet-venv/bin:$PATH
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://
export RAY_enable_autoscaler_v2=0 # The newer autoscaler stalls on machines reached over ssh.

case $1 in
install)
    # A warmfleet that was installed some other way is left alone.
    if [ -d ~/warmfleet-venv ] || ! command -v warmfleet >/dev/null; then
        python=$(command -v python3.12 || command -v python3.11) ||
            { echo "warmfleet needs Python 3.11 or 3.12 on $(hostname)." >&2 && exit 1; }
        "$python" -m venv ~/warmfleet-venv
        ~/warmfleet-venv/bin/pip install --constraint ~/warmfleet/constraints.txt ~/warmfleet
        # Ray's own commands over ssh look for `ray` on PATH.
        grep -qs warmfleet-venv ~/.bashrc || echo 'PATH=~/warmfleet-venv/bin:$PATH' >>~/.bashrc
    fi
    ;;
head)
    : "${WARMFLEET_REDIS_PASSWORD:?is missing from ~/.warmfleet.env}"
    export PATH=$PATH:~/warmfleet/.venv/redis/bin
    ~/warmfleet/scripts/install-redis
    mkdir -p -m 700 ~/warmfleet-redis
    password=$(printf %s "$WARMFLEET_REDIS_PASSWORD" | sed 's/[\\"]/\\&/g')
    cat >~/warmfleet-redis/redis.conf <<END
port 6380
requirepass "$password"
appendonly yes
save ""
dir "$HOME/warmfleet-redis"
logfile redis.log
pidfile redis.pid
daemonize yes
END
    if ! (: </dev/tcp/127.0.0.1/6380) 2>/dev/null; then
        "$(command -v redis-server || command -v valkey-server)" ~/warmfleet-redis/redis.conf
    fi
    ray stop
    ray start --head --port 6379 --autoscaling-config ~/ray_bootstrap_config.yaml
    ;;
worker)
    ray stop
    ray start --address "$RAY_HEAD_IP:6379"
    ;;
esac

#!/usr/bin/env bash
# The `kv` example beside redis-server, and `http` beside one nginx worker: one core for the server and
# one for the client. Prints each one's requests a second in three alternating rounds.
# It needs Debian's redis-server, redis-tools, nginx-light and wrk.
set -euo pipefail
cd "$(dirname "$0")/.."
for tool in redis-server redis-benchmark nginx wrk; do
    command -v "$tool" >/dev/null || { echo "servers.sh: $tool is not installed" >&2; exit 1; }
done
cargo build --quiet --release --example kv --example http
work=$(mktemp -d)
pids=()
trap 'kill "${pids[@]}"; wait; rm -rf "$work"' EXIT

cat >"$work/nginx.conf" <<CONF
daemon off; worker_processes 1; pid $work/nginx.pid; events {}
http {
    access_log off; keepalive_requests 100000000;
    server { listen 127.0.0.1:17083; location / { return 200 "Hello, world!\n"; } }
}
CONF
serve() { "$@" >/dev/null & pids+=($!); }
serve target/release/examples/kv 127.0.0.1:17080 --threads 1
serve redis-server --bind 127.0.0.1 --port 17081 --save '' --dir "$work"
serve target/release/examples/http 127.0.0.1:17082 --threads 1
serve nginx -c "$work/nginx.conf" -e "$work/nginx.log"
sleep 1
for pid in "${pids[@]}" $(pgrep -P "${pids[3]}"); do taskset -a -p -c 1 "$pid" >/dev/null; done

redis() {
    timeout 60 taskset -c 0 redis-benchmark -p "$1" -P "$2" -n $((100000 * $2 / ($2 > 1 ? 2 : 1))) \
        -r 10000 -t set,get --csv 2>/dev/null | awk -F'"' '/SET|GET/ { printf "%s %d  ", $2, $4 }'
}
web() { taskset -c 0 wrk -t1 -c50 -d2s "http://127.0.0.1:$1/" | awk '/Requests.sec/ { printf "%d", $2 }'; }
for _ in 1 2 3; do
    for depth in 1 16; do
        echo "pipeline $depth: kv $(redis 17080 $depth) redis-server $(redis 17081 $depth)"
    done
    echo "wrk: http $(web 17082)  nginx $(web 17083)"
done

#!/usr/bin/env bash
# Trains across two hosts in network namespaces: unbroken, with the link cut, and with 10 ms of delay.
# Run it as root. It needs Debian's iproute2, nftables, vde-switch and vde-wirefilter.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
net=trainer-$$
work=$(mktemp -d)
cd "$work"

clean_up() {
  for name in 0 1 switch; do
    ip netns pids "$net-$name" | xargs -r kill -9
    ip netns delete "$net-$name"
  done
  rm -rf "$work"
}
trap clean_up EXIT
switch() { ip netns exec "$net-switch" "$@"; }

ip netns add "$net-switch"
switch ip link add lan up type bridge
for host in 0 1; do
  ip netns add "$net-$host"
  switch ip link add "port$host" up master lan type veth peer name eth0 netns "$net-$host"
  ip -n "$net-$host" address add "10.77.0.1$host/24" dev eth0
  ip -n "$net-$host" link set eth0 up
  ip -n "$net-$host" link set lo up
done

port=29500
on_both() { # the arguments of torchrun; fails if either host does
  local jobs=() status=0
  port=$((port + 1))
  for host in 0 1; do
    # Hosts that could see the processes of each other would share their gradients through memory.
    ip netns exec "$net-$host" unshare --pid --fork --mount-proc \
      env GLOO_SOCKET_IFNAME=eth0 OMP_NUM_THREADS=1 TORCH_CPP_LOG_LEVEL=ERROR \
      "$python" -m torch.distributed.run --nnodes 2 --node-rank $host --master-addr 10.77.0.10 --master-port $port \
      "$@" 2> "host$host.log" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  return $status
}
fit=(-m trainer fit "$root/configs/digits.toml" --resume --set run.epochs=150 --set distributed.timeout=10
  --set 'hooks.often={type="checkpoint", every="100 steps"}')

echo "== unbroken"
on_both "${fit[@]}" --out whole
tail -n 2 host0.log

echo "== with the link cut"
(
  until compgen -G 'cut/checkpoints/often*' > /dev/null; do sleep 0.05; done
  ip netns exec "$net-1" nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; policy drop; }'
  date +%s > cut-at
) &
if on_both "${fit[@]}" --out cut; then echo "the job should have failed" && exit 1; fi
echo "both hosts ended $(($(date +%s) - $(cat cut-at))) s after the cut:"
grep -h '^error: .*lost touch' host0.log host1.log
[ -z "$(ip netns pids "$net-0")$(ip netns pids "$net-1")" ]
ip netns exec "$net-1" nft delete table inet cut
on_both "${fit[@]}" --out cut
"$python" - <<'PYTHON'
from safetensors.numpy import load_file
cut, whole = (load_file(f"{run}/model.safetensors") for run in ("cut", "whole"))
assert all((cut[name] == values).all() for name, values in whole.items())
print("resumed, its weights are the unbroken run's")
PYTHON

echo "== with 5 ms of delay each way"
switch ip link add near up type bridge
switch ip link set port1 master near
for tap in a:near b:lan; do
  switch ip tuntap add "tap${tap%:*}" mode tap
  switch ip link set "tap${tap%:*}" up master "${tap#*:}"
done
switch vde_switch --daemon --hub --tap tapa --sock "$work/hub" < /dev/null > hub.log 2>&1
switch setsid -f sh -c "sleep infinity | wirefilter -v $work/hub:tap://tapb -d 5" < /dev/null > wire.log 2>&1
on_both "$root/benchmarks/workers.py" --samples 38400

#!/bin/bash
# The node's side of the pod tier. node.py runs it as the first process of fresh namespaces,
# in a folder that holds its configuration. Nothing here can reach the machine's network.
set -euo pipefail
[[ $PPID == 1 && $(ls /proc/sys/net/ipv4/conf) == $'all\ndefault\nlo' ]] ||
  { echo "This is not a fresh namespace."; exit 1; }
address=10.244.0.1
hostname node

# Whatever the runtime and the kubelet write stays in this folder.
mount -t tmpfs tmpfs /run
for place in lib log; do
  mkdir "var-$place"
  mount --bind "var-$place" "/var/$place"
done

# Only the cgroups that were made for this node are visible.
umount --recursive /sys/fs/cgroup
mount -t sysfs -o ro sysfs /sys
if [[ $(wc -l </proc/self/cgroup) == 1 ]]; then
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  # Under cgroup v2, a group that hands controllers down may hold no process itself.
  mkdir /sys/fs/cgroup/init
  for pid in 1 $$; do echo "$pid" >/sys/fs/cgroup/init/cgroup.procs; done
  read -ra controllers </sys/fs/cgroup/cgroup.controllers
  echo "${controllers[@]/#/+}" >/sys/fs/cgroup/cgroup.subtree_control
else
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=: read -r _ controller _; do
    name=${controller#name=}
    mkdir "/sys/fs/cgroup/${name:=unified}"
    case $controller in
      "") mount -t cgroup2 cgroup2 "/sys/fs/cgroup/$name" ;;
      name=*) mount -t cgroup -o "none,$controller" cgroup "/sys/fs/cgroup/$name" ;;
      *) mount -t cgroup -o "$controller" cgroup "/sys/fs/cgroup/$name" ;;
    esac
  done </proc/self/cgroup
fi

# The kubelet would change these for the whole machine. It gets files that say what it wants.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
while read -r key value; do
  echo "$value" >"sysctl-${key##*/}"
  mount --bind "sysctl-${key##*/}" "/proc/sys/$key"
done <<END
vm/overcommit_memory 1
vm/panic_on_oom 0
kernel/panic 10
kernel/panic_on_oops 1
kernel/keys/root_maxkeys 1000000
kernel/keys/root_maxbytes 25000000
END
mount --make-rshared /

ip link set lo up
ip link add cni0 address 02:00:00:00:00:01 type bridge
ip address add $address/24 dev cni0
ip link set cni0 up
ip route add 10.96.0.0/24 dev cni0 src $address
sysctl --quiet --write net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
touch network-is-up

containerd --config containerd.toml &>containerd.log &
until ctr version &>/dev/null; do sleep 0.2; done
for image in "$IMAGES"/*.tar; do ctr --namespace k8s.io images import "$image"; done

until [[ -e api-server-is-up ]]; do sleep 0.2; done
kube-proxy --kubeconfig="$KUBECONFIG" --proxy-mode=iptables --cluster-cidr=10.244.0.0/24 \
  --oom-score-adj=0 --conntrack-max-per-core=0 \
  --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0 &>kube-proxy.log &
kubelet --config=kubelet.json --kubeconfig="$KUBECONFIG" --node-ip=$address &>kubelet.log

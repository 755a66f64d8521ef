#!/bin/sh
# Usage: cluster.sh COMMAND...
# Runs COMMAND on the login node of a Slurm cluster that lasts as long as it does. It takes root.
#
# The hosts are `login`, `node1` and `node2`. Each has its own name, network, /dev/shm and /run, and
# one bridge joins them to each other and to nothing else. They share the other files, as over NFS.
# The configuration, the key and all state are in a temporary folder, which $CLUSTER names.
set -eu
PATH=$PATH:/usr/sbin:/sbin

if [ $$ != 1 ]; then
    [ "$(id -u)" = 0 ] || { echo "cluster.sh: it takes root to make the nodes' namespaces" >&2 && exit 2; }
    CLUSTER=$(mktemp -d)
    export CLUSTER
    trap 'rm -rf "$CLUSTER"' EXIT
    trap 'exit 130' INT TERM
    # When the first process of a PID namespace ends, so do all the others.
    unshare --pid --kill-child --mount-proc --net --uts --ipc "$0" "$@"
    exit
fi

daemons=""
finish() {
    status=$?
    [ "$status" = 0 ] || tail -n 15 "$CLUSTER"/*.log >&2
    # shellcheck disable=SC2086 # a list of words
    kill $daemons 2>/dev/null || :
    exit "$status"
}
trap finish EXIT

wait_for() { # a command to succeed
    for _ in $(seq 300); do
        "$@" >/dev/null 2>&1 && return
        sleep 0.2
    done
    echo "cluster.sh: gave up waiting for: $*" >&2
    return 1
}

chmod 755 "$CLUSTER"
mkdir "$CLUSTER/state" "$CLUSTER/node1" "$CLUSTER/node2"
export SLURM_CONF="$CLUSTER/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket=$CLUSTER/munge.socket
StateSaveLocation=$CLUSTER/state
SlurmdSpoolDir=$CLUSTER/%n
SlurmctldPidFile=$CLUSTER/slurmctld.pid
SlurmdPidFile=$CLUSTER/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
# slurmd 22.05 does not start without a cgroup back end, though no plugin above uses one. This one
# does nothing until it is used.
printf '%s\n' CgroupPlugin=cgroup/v1 CgroupAutomount=no >"$CLUSTER/cgroup.conf"
printf '%s\n' '127.0.0.1 localhost' '192.0.2.9 login' '192.0.2.1 node1' '192.0.2.2 node2' >"$CLUSTER/hosts"

# No daemon can reach this machine's own services or cgroups.
own_folders=$(printf 'mount -t tmpfs none %s\n' /run /dev/shm /sys/fs/cgroup)
sh -ec "$own_folders"
mount --bind "$CLUSTER/hosts" /etc/hosts
hostname login
ip link set lo up
ip link add switch up type bridge
ip address add 192.0.2.9/24 dev switch

mungekey --create --keyfile "$CLUSTER/munge.key"
munged --foreground --key-file "$CLUSTER/munge.key" --socket "$CLUSTER/munge.socket" \
    --pid-file "$CLUSTER/munged.pid" --seed-file "$CLUSTER/munge.seed" >"$CLUSTER/munged.log" 2>&1 &
daemons=$!
wait_for test -S "$CLUSTER/munge.socket"
slurmctld -D >"$CLUSTER/slurmctld.log" 2>&1 &
daemons="$! $daemons"

for i in 1 2; do
    unshare --net --uts --mount --ipc sh -ec "$own_folders
        hostname node$i
        ip link set lo up
        ip link add eth0 up type veth peer name port$i netns 1
        ip address add 192.0.2.$i/24 dev eth0
        exec slurmd -D" >"$CLUSTER/node$i.log" 2>&1 &
    daemons="$! $daemons"
    wait_for ip link set "port$i" master switch up
done
is_idle() { [ "$(sinfo --noheader --format '%D %t')" = '2 idle' ]; }
wait_for is_idle

"$@"

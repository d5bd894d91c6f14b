#!/usr/bin/env bash
# Usage (as root): slurm-up.sh STATE_DIR
# Then:            STATE_DIR/login sbatch ...      (clients only reach the cluster through it)
# Three nodes with fake GPUs and no accounting database. install-slurm.sh installs what it needs.
# STATE_DIR: a short path without spaces, since it holds Unix sockets and goes into slurm.conf.
# Running it again starts only the hosts that are not running, so it also reboots a killed node.
set -euo pipefail
state=$(realpath -m "${1:?usage: slurm-up.sh STATE_DIR}")
nodes=3
ns=slurm$(cksum <<<"$state" | cut -d' ' -f1)
net=10.77.0
mkdir -p "$state"/{etc,log,pid,spool/ctl,gpu}
export SLURM_CONF=$state/etc/slurm.conf

wait_for() {
    for _ in $(seq 300); do "$@" &>/dev/null && return; sleep 0.2; done
    echo "timed out on: $* (see $state/log)" >&2; exit 1
}

# Each host has its own network, with no route out, and its own hostname.
# It has its own PID namespace, so `kill -9 $(cat pid/HOST)` is a power cut that
# leaves no orphans. `hosts: files`, because there is no route to any DNS server.
boot() {
    local host=$1 command=$2
    grep -qsF "$state/etc/hosts" "/proc/$(cat "$state/pid/$host" 2>/dev/null || echo none)/cmdline" && return
    setsid ip netns exec "$ns-$host" unshare --uts --pid --mount-proc --kill-child bash -ec "
        hostname $host
        mount --bind $state/etc/hosts /etc/hosts
        mount --bind $state/etc/nsswitch.conf /etc/nsswitch.conf
        $command & wait" </dev/null &>>"$state/log/$host.log" &
    echo $! >"$state/pid/$host"
    disown
}

if [[ ! -e $SLURM_CONF ]]; then
    { echo "127.0.0.1 localhost"; echo "$net.254 ctl"
      for i in $(seq "$nodes"); do echo "$net.$i n$i"; done; } >"$state/etc/hosts"
    sed 's/^hosts:.*/hosts: files/' /etc/nsswitch.conf >"$state/etc/nsswitch.conf"
    (umask 077; head -c 128 /dev/urandom >"$state/etc/munge.key")
    # Slurm sets CUDA_VISIBLE_DEVICES only for GPUs that have a File.
    for g in 0 1; do [[ -e $state/gpu/$g ]] || mknod "$state/gpu/$g" c 1 3; done
    echo "Name=gpu Type=fake File=$state/gpu/[0-1]" >"$state/etc/gres.conf"
    # slurmd exits if it cannot detect a cgroup version; v1 touches nothing unless a plugin asks.
    echo CgroupPlugin=cgroup/v1 >"$state/etc/cgroup.conf"
    cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=ctl
SlurmUser=root
AuthInfo=socket=$state/munge.sock
StateSaveLocation=$state/spool/ctl
SlurmdSpoolDir=$state/spool/%n
SlurmctldPidFile=$state/spool/slurmctld.pid
SlurmdPidFile=$state/spool/%n.pid
JobCompType=jobcomp/filetxt
JobCompLoc=$state/log/jobcomp.txt
MailProg=/bin/true
# No cgroup plugins: the nodes share one kernel and its cgroup tree.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
# The nodes claim more CPUs and memory than the machine may have.
SlurmdParameters=config_overrides
# Short timers, so that failure tests take seconds.
SlurmdTimeout=15
KillWait=20
MinJobAge=10
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
# 1 lets a killed node rejoin; 2 would also undo State=DOWN within seconds.
ReturnToService=1
NodeName=n[1-$nodes] CPUs=4 RealMemory=4096 Gres=gpu:fake:2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=main Nodes=ALL Default=YES State=UP PriorityTier=1
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
CONF
fi

if [[ ! -e /run/netns/$ns-ctl ]]; then
    ip netns add "$ns-ctl"
    ip -n "$ns-ctl" -batch - <<NET
link set lo up
link add br0 up type bridge
addr add $net.254/24 dev br0
NET
fi
for i in $(seq "$nodes"); do
    [[ -e /run/netns/$ns-n$i ]] && continue
    ip netns add "$ns-n$i"
    ip -n "$ns-ctl" link add "n$i" up master br0 type veth peer name eth0 netns "$ns-n$i"
    ip -n "$ns-n$i" -batch - <<NET
link set lo up
link set eth0 up
addr add $net.$i/24 dev eth0
NET
done

# `env -C`, because entering a mount namespace resets the working directory.
cat >"$state/login" <<LOGIN
#!/usr/bin/env bash
read -r init <"/proc/\$(<$state/pid/ctl)/task/\$(<$state/pid/ctl)/children"
exec nsenter -t "\$init" --net --uts --mount --pid env -C "\$PWD" SLURM_CONF=$SLURM_CONF "\$@"
LOGIN
chmod +x "$state/login"

# --force: munged otherwise rejects a state directory whose parents are not laid out like /run.
ctl="rm -f $state/munge.sock*
    munged --force --socket=$state/munge.sock --key-file=$state/etc/munge.key \
        --pid-file=$state/spool/munged.pid --seed-file=$state/spool/munged.seed \
        --log-file=$state/log/munged.log"
boot ctl "$ctl
    slurmctld -D"
wait_for "$state/login" scontrol ping
for i in $(seq "$nodes"); do boot "n$i" "mkdir -p $state/spool/n$i; slurmd -D"; done
ready() { [[ $("$state/login" sinfo -hN -p main -o %t | grep -cvE 'unk|\*') == "$nodes" ]]; }
wait_for ready
"$state/login" sinfo

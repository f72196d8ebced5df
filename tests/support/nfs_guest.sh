#!/bin/bash
# The first process of a User-Mode Linux, which has no network but its own loopback. It starts the
# kernel's NFS server, and runs the script that is named in $WORK. The host's files are read-only.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
trap 'echo o > /proc/sysrq-trigger; sleep 60' EXIT

mount -t proc proc /proc
mount -t tmpfs tmpfs /run
ip link set lo up
mkdir /run/lib /run/export
ln -s /usr/lib/uml/modules /run/lib/modules
modprobe --dirname /run --all nfsd nfsv4
mount -t nfsd nfsd /proc/fs/nfsd
mount -t tmpfs tmpfs /run/export

# All mounts of one kernel are one client to the server, which would never recall a delegation.
echo 0 > /proc/sys/fs/leases-enable
echo -3 > /proc/fs/nfsd/versions
echo "tcp 2049" > /proc/fs/nfsd/portlist
echo 8 > /proc/fs/nfsd/threads

# These are the answers that the kernel would ask of rpc.mountd. The flags are insecure,
# no_subtree_check and fsid, which is 0.
never=2147483647 flags=$((0x2 | 0x400 | 0x2000))
echo "nfsd 127.0.0.1 $never all" > /proc/net/rpc/auth.unix.ip/channel
echo "all /run/export $never $flags 65534 65534 0" > /proc/net/rpc/nfsd.export/channel
echo "all 1 \\x00000000 $never /run/export" > /proc/net/rpc/nfsd.fh/channel

bash "$WORK"

#!/bin/busybox sh
# A guest's first process. GUEST_ROOT comes from the kernel's command line.
set -e
/bin/busybox --install -s /bin
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root
mkdir -p /proc /sys /dev /tmp /run /etc /new /lower /upper
for module in /modules/*; do insmod "$module"; done

nine() { mkdir -p "$2"; mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000$3" "$1" "$2"; }

case $GUEST_ROOT in
tiny) root= ;;
disk) root=/new
    mount -t devtmpfs dev /dev
    mount -t ext4 /dev/vda /new ;;
host) root=/new
    nine host /lower ,ro,cache=loose
    mount -t tmpfs upper /upper
    mkdir /upper/files /upper/work
    mount -t overlay -o lowerdir=/lower,upperdir=/upper/files,workdir=/upper/work root /new
    mount -t tmpfs run /new/run ;;
esac
nine share $root/share
if [ "$root" ]; then
    nine modules /new/usr/lib/modules ,ro,cache=loose
    cp /jobs /new/jobs
fi

if [ "$GUEST_ROOT" = disk ]; then
    printf '[Unit]\nAfter=multi-user.target\n[Service]\nEnvironment=HOME=/root\nExecStart=/jobs\n' \
        >/new/etc/systemd/system/jobs.service
    ln -s ../jobs.service /new/etc/systemd/system/multi-user.target.wants/
    ln -s /dev/null /new/etc/systemd/system/serial-getty@.service
    exec switch_root /new /lib/systemd/systemd
fi

mount -t proc proc $root/proc
mount -t sysfs sys $root/sys
mount -t cgroup2 cgroup2 $root/sys/fs/cgroup
mount -t bpf bpf $root/sys/fs/bpf
mount -t devtmpfs dev $root/dev
mkdir $root/dev/pts $root/dev/shm
mount -t devpts -o ptmxmode=666 pts $root/dev/pts
mount -t tmpfs shm $root/dev/shm
ln -s /proc/self/fd $root/dev/fd
ln -s fd/0 $root/dev/stdin; ln -s fd/1 $root/dev/stdout; ln -s fd/2 $root/dev/stderr
ip link set lo up
if [ "$root" ]; then exec switch_root /new /jobs; fi
exec /jobs

/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* The few parts of the kernel's stable BPF ABI that we use, so that building needs no kernel headers. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16, be16;
typedef unsigned int u32, be32;
typedef unsigned long long u64;
typedef int s32;
typedef _Bool bool;
enum { false, true };
#define NULL ((void *)0)

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
/* The verifier checks such a function once, not at each call, and so wants its pointers tested for NULL. */
#define SHARED __attribute__((noinline))
#define swap16 __builtin_bswap16
#define swap32 __builtin_bswap32
#define count(counter) __sync_fetch_and_add(&(counter), 1)

enum { AF_INET = 2, AF_INET6 = 10 };
enum { SOCK_STREAM = 1, SOCK_DGRAM = 2 };
enum { IPPROTO_TCP = 6, IPPROTO_UDP = 17, IPPROTO_MPTCP = 262 };
enum { EPERM = 1, EPROTONOSUPPORT = 93, ECONNREFUSED = 111 };
enum { TCP_STATE_LISTEN = 10, LOOPBACK_IFINDEX = 1 };
enum { BPF_ANY = 0, BPF_NOEXIST = 1, BPF_F_NO_PREALLOC = 1, BPF_STORAGE_CREATE = 1 };
#define BPF_F_CURRENT_NETNS (-1LL)

enum {
	BPF_MAP_TYPE_HASH = 1,
	BPF_MAP_TYPE_ARRAY = 2,
	BPF_MAP_TYPE_LRU_HASH = 9,
	BPF_MAP_TYPE_LPM_TRIE = 11,
	BPF_MAP_TYPE_CGROUP_STORAGE = 19,
	BPF_MAP_TYPE_SK_STORAGE = 24,
	BPF_MAP_TYPE_RINGBUF = 27,
};

/* libbpf reads a map's definition from the BTF of these pointer types. */
#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct {                                              \
		int (*type)[BPF_MAP_TYPE_##kind];             \
		int (*max_entries)[entries];                  \
		int (*map_flags)[flags];                      \
		key_type *key;                                \
		value_type *value;                            \
	} name SEC(".maps")

struct bpf_spin_lock {
	u32 val;
};

/* Contexts are volatile: the verifier accepts only whole-field access at constant offsets. */
struct bpf_sock {
	volatile u32 bound_dev_if, family, type, protocol, mark, priority;
	volatile be32 src_ip4, src_ip6[4];
	volatile u32 src_port;
	volatile be16 dst_port;
	u16 : 16;
	volatile be32 dst_ip4, dst_ip6[4];
	volatile u32 state;
};

struct bpf_tcp_sock {
	volatile u32 snd_cwnd, srtt_us, rtt_min, snd_ssthresh, rcv_nxt, snd_nxt, snd_una, mss_cache;
};

struct bpf_sock_addr {
	volatile u32 user_family;
	volatile be32 user_ip4, user_ip6[4], user_port;
	volatile u32 family, type, protocol;
	volatile be32 msg_src_ip4, msg_src_ip6[4];
	struct bpf_sock *volatile sk;
};

struct __sk_buff {
	volatile u32 len, pkt_type, mark, queue_mapping, protocol, vlan_present, vlan_tci, vlan_proto;
	volatile u32 priority, ingress_ifindex, ifindex, tc_index, cb[5], hash, tc_classid, data, data_end;
	volatile u32 napi_id, family, remote_ip4, local_ip4, remote_ip6[4], local_ip6[4];
	volatile u32 remote_port, local_port, data_meta;
	volatile u64 flow_keys, tstamp;
	volatile u32 wire_len, gso_segs;
	struct bpf_sock *volatile sk;
	volatile u32 gso_size;
};

#define HELPER(number, result, name, ...) static result (*const bpf_##name)(__VA_ARGS__) = (void *)number
HELPER(1, void *, map_lookup_elem, void *map, const void *key);
HELPER(2, long, map_update_elem, void *map, const void *key, const void *value, u64 flags);
HELPER(3, long, map_delete_elem, void *map, const void *key);
HELPER(9, long, skb_store_bytes, struct __sk_buff *, u32 offset, const void *from, u32 len, u64 flags);
HELPER(14, u64, get_current_pid_tgid, void);
HELPER(16, long, get_current_comm, void *to, u32 size);
HELPER(26, long, skb_load_bytes, struct __sk_buff *, u32 offset, void *to, u32 len);
HELPER(46, u64, get_socket_cookie, void *ctx);
HELPER(81, void *, get_local_storage, void *map, u64 flags);
HELPER(84, struct bpf_sock *, sk_lookup_tcp, void *ctx, void *tuple, u32 size, u64 netns, u64 flags);
HELPER(85, struct bpf_sock *, sk_lookup_udp, void *ctx, void *tuple, u32 size, u64 netns, u64 flags);
HELPER(86, long, sk_release, struct bpf_sock *);
HELPER(93, long, spin_lock, struct bpf_spin_lock *);
HELPER(94, long, spin_unlock, struct bpf_spin_lock *);
HELPER(95, struct bpf_sock *, sk_fullsock, struct bpf_sock *);
HELPER(96, struct bpf_tcp_sock *, tcp_sock, struct bpf_sock *);
HELPER(107, void *, sk_storage_get, void *map, struct bpf_sock *, void *initial, u64 flags);
HELPER(108, long, sk_storage_delete, void *map, struct bpf_sock *);
HELPER(125, u64, ktime_get_boot_ns, void);
HELPER(129, u64, sk_ancestor_cgroup_id, struct bpf_sock *, int level);
HELPER(131, void *, ringbuf_reserve, void *ring, u64 size, u64 flags);
HELPER(132, void, ringbuf_submit, void *record, u64 flags);
HELPER(181, long, loop, u32 times, void *step, void *state, u64 flags);
HELPER(187, int, set_retval, int error);

/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Every file uses these: the kernel's UAPI headers, and the macros and helper prototypes that libbpf's headers would
 * give. Zig ships the former but not the latter. Its headers are newer than Linux 6.1, so use only what 6.1 has.
 */
#pragma once
#include <linux/bpf.h>
#include <linux/errno.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <stdbool.h>
#include <stddef.h>

typedef __u8 u8;
typedef __u16 u16;
typedef __u32 u32;
typedef __u64 u64;
typedef __s32 s32;
typedef __be16 be16;
typedef __be32 be32;

/* Contexts are volatile, because the verifier accepts only whole-field access at constant offsets. */
typedef volatile struct __sk_buff skb_ctx;
typedef volatile struct bpf_sock sock_ctx;
typedef volatile struct bpf_sock_addr sock_addr_ctx;
typedef volatile struct bpf_tcp_sock tcp_sock_ctx;

/* The UAPI headers do not have these numbers. */
enum { AF_INET = 2, AF_INET6 = 10 };
enum { SOCK_STREAM = 1, SOCK_DGRAM = 2 };
enum { LOOPBACK_IFINDEX = 1 };
enum { TCP_NOTSENT_LOWAT = 25 };

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
/* The verifier checks a global function once, not at each call, and so wants its pointers tested for NULL. */
#define GLOBAL __attribute__((noinline))
#define swap16 __builtin_bswap16
#define swap32 __builtin_bswap32
#define fetch_and_increment(counter) __sync_fetch_and_add(&(counter), 1)

/* libbpf reads a map's definition from the BTF of these pointer types. */
#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct {                                              \
		int (*type)[BPF_MAP_TYPE_##kind];             \
		int (*max_entries)[entries];                  \
		int (*map_flags)[flags];                      \
		key_type *key;                                \
		value_type *value;                            \
	} name SEC(".maps")

#define HELPER(result, name, ...) static result (*const bpf_##name)(__VA_ARGS__) = (void *)BPF_FUNC_##name
HELPER(void *, map_lookup_elem, void *map, const void *key);
HELPER(long, map_update_elem, void *map, const void *key, const void *value, u64 flags);
HELPER(long, map_delete_elem, void *map, const void *key);
HELPER(long, skb_store_bytes, skb_ctx *, u32 offset, const void *from, u32 len, u64 flags);
HELPER(long, l3_csum_replace, skb_ctx *, u32 offset, u64 from, u64 to, u64 size);
HELPER(long, l4_csum_replace, skb_ctx *, u32 offset, u64 from, u64 to, u64 flags);
HELPER(long, clone_redirect, skb_ctx *, u32 ifindex, u64 flags);
HELPER(u64, get_current_pid_tgid, void);
HELPER(long, get_current_comm, void *to, u32 size);
HELPER(long, redirect, u32 ifindex, u64 flags);
HELPER(long, setsockopt, volatile void *ctx, int level, int name, void *value, int size);
HELPER(long, skb_load_bytes, skb_ctx *, u32 offset, void *to, u32 len);
HELPER(long, csum_diff, const void *from, u32 from_size, const void *to, u32 to_size, u32 seed);
HELPER(long, skb_change_tail, skb_ctx *, u32 length, u64 flags);
HELPER(u64, get_socket_cookie, volatile void *ctx);
HELPER(long, fib_lookup, skb_ctx *, void *query, int size, u32 flags);
HELPER(void *, get_local_storage, void *map, u64 flags);
HELPER(sock_ctx *, sk_lookup_tcp, volatile void *ctx, void *tuple, u32 size, u64 netns, u64 flags);
HELPER(sock_ctx *, sk_lookup_udp, volatile void *ctx, void *tuple, u32 size, u64 netns, u64 flags);
HELPER(long, sk_release, sock_ctx *);
HELPER(long, spin_lock, struct bpf_spin_lock *);
HELPER(long, spin_unlock, struct bpf_spin_lock *);
HELPER(sock_ctx *, sk_fullsock, sock_ctx *);
HELPER(tcp_sock_ctx *, tcp_sock, sock_ctx *);
HELPER(void *, sk_storage_get, void *map, sock_ctx *, void *initial, u64 flags);
HELPER(long, sk_storage_delete, void *map, sock_ctx *);
HELPER(long, probe_read_kernel, void *to, u32 size, const void *from);
HELPER(u64, ktime_get_boot_ns, void);
HELPER(u64, sk_ancestor_cgroup_id, sock_ctx *, int level);
HELPER(void *, ringbuf_reserve, void *ring, u64 size, u64 flags);
HELPER(void, ringbuf_submit, void *record, u64 flags);
HELPER(long, check_mtu, skb_ctx *, u32 ifindex, u32 *mtu, s32 difference, u64 flags);
HELPER(long, for_each_map_elem, void *map, void *step, void *state, u64 flags);
HELPER(long, loop, u32 times, void *step, void *state, u64 flags);
HELPER(int, set_retval, int error);

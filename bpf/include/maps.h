/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* These maps hold the state that the hooks share. Pinned maps outlive an upgrade, so their names and layouts are a
 * stored format. ebpf_egress/kernel/structs.py repeats the layouts. Ports are in host order, times are on the boot
 * clock, and no struct has hidden padding.
 */
#pragma once
#include "include/address.h"

enum flow_path {
	PATH_NONE,
	PATH_DIRECT,  /* The address, port and budget are checked. */
	PATH_TUNNEL,  /* The ClientHello's SNI is checked as well. */
	PATH_STEERED, /* It goes to the resolver or the broker, which debit for themselves. */
	PATH_OWN,     /* It is between the sandbox's own processes. */
	PATH_INBOUND, /* It was accepted under an `inbound` rule. */
	PATH_STOPPED,
};

enum sandbox_flag {
	SANDBOX_OBSERVE = 1,	  /* What would be denied is logged and allowed. */
	SANDBOX_NETWORKS = 2,	  /* It has rules that name addresses. */
	SANDBOX_FREEZES = 4,	  /* Its connections stall at its run's end, as they may carry on. */
	SANDBOX_ADOPTED = 8,	  /* Some of its sockets may be older than our hooks. */
	SANDBOX_LINK_DEBITS = 16, /* Its interface hook counts bytes, so its cgroup hook must not. */
	SANDBOX_SPLICES = 32,	  /* Its tunnels go through the broker. */
	SANDBOX_CARRIES_ON = 64,  /* Its run takes over the connections of the run before. */
};

/* A sandbox is what the hooks are attached to. It holds the grants, and outlives a run that is reauthorized. */
struct sandbox {
	u64 cgroup_id;
	u32 number;
	u32 run;
	u32 flags;
	u16 datagram_port[2]; /* These are our listeners' ports, for IPv4 and then IPv6. */
	u16 stream_port[2];
	/* This counts its run's narrowings, so that a daemon can tell if one never reached the disk. */
	u32 narrowings;
};

enum tally_kind { TALLY_NONE, TALLY_DESTINATION, TALLY_LOOKUP, TALLY_INBOUND, TALLY_DENIAL, TALLY_CLASS };

/* A destination is a name's number or else an address, with a port. The last three fields are for denials, but
 * a destination that a class with a share has reached holds the class's number in `protocol`.
 */
struct tally_key {
	u32 run;
	u32 name;
	struct address address;
	u16 port;
	u16 kind;
	u16 protocol;
	u8 reason;
	u8 layer;
};

struct tally {
	u64 amount; /* This is a number of bytes, or how often a denial happened. */
	u32 contacted; /* This counts the debits, so that a refund can tell whether it undoes the only one. */
	u32 unused;
	struct tally_key older; /* A run's tallies form a list, so that reading them needs no scan. */
};

enum run_state { RUN_ACTIVE, RUN_COMPLETED, RUN_EXHAUSTED, RUN_EXPIRED, RUN_REVOKED };

struct ledger {
	struct bpf_spin_lock lock; /* This also guards the run's tallies, rules and shares. */
	u16 state;
	u16 reason;
	u64 deadline;
	u64 ended_at;
	u64 bytes_used, bytes_limit;
	u64 bytes_resent;
	u32 destinations_used, destinations_limit;
	u32 names_used, names_limit;
	struct tally_key refused; /* This is the debit that ended the run. */
	u64 refused_bytes;
	u32 refused_first;
	u32 refused_rule;
	struct tally_key newest;
	u32 contact_tallies, denial_tallies;
	u64 denials;
	u64 events_lost;
	u64 reset_bucket;
	u64 orig_dsts_recorded;
};

struct rule_key {
	u32 run;
	u32 rule; /* Rules are numbered from 1, and 0 is no rule. */
};

struct rule {
	u64 expires; /* This is 0 once the rule is dropped. */
	u64 bytes_used, bytes_limit;
};

/* A class that has a share is numbered from here, so that it can have a rule_key. */
#define FIRST_CLASS 0x40000000

/* This holds a class's share, or what a rule has beyond its limit of bytes. */
struct share {
	u64 bytes_used; /* For a rule, these are the bytes that were left out of the run's as separate. */
	u64 bytes_limit;
	u32 destinations_used, destinations_limit;
	u32 requests_used, requests_limit;
	u32 class;  /* This is the number of a rule's class, if that has a share. */
	u32 parent; /* The next ledger up knows the rule or class by this number. */
	u32 separate;
	u32 unused;
};

/* Eight levels of child runs fit under a run that draws on its task's ledger. */
#define MOST_ANCESTORS 9

struct lineage {
	u32 ancestors[MOST_ANCESTORS]; /* These are ledgers' numbers, nearest first, and then zeros. */
	u32 ended_by;		       /* This is the ancestor whose end closed the run's ledger. */
};

struct grant_key {
	u32 sandbox;
	u32 name; /* With 0, the key finds what the address leads to, whichever name is meant. */
	struct address address;
	u16 port;
	u16 protocol;
};

struct grant {
	u32 name;
	u32 rule;
	u32 fallback_rule; /* This takes over when `rule` expires, with no help from user space. */
	u32 path;
};

/* The `networks` map holds these lists, beside those for TCP and UDP. In LIST_SOURCE each value is not a grant,
 * but the source address for that route.
 */
enum network_list { LIST_DENY = 256, LIST_GUARD, LIST_INBOUND, LIST_SOURCE };

struct network_key {
	u32 prefix_bits;
	u32 sandbox;
	u16 port;
	u16 list;
	struct address address;
};

struct name_key {
	u32 sandbox;
	u8 text[256];
};

struct process {
	u32 pid;
	u8 comm[16];
};

/* A flow is a verdict, kept with its socket or connection. The address is the one asked for, before any NAT. */
struct flow {
	u32 sandbox;
	u32 run;
	struct address address;
	u16 port;
	u16 protocol;
	u32 name;
	u32 rule;
	u32 next_seq; /* This is TCP's high-water mark. */
	u8 path;
	u8 reason;     /* This says why it was stopped, or would have been. */
	u8 synced;     /* This says that next_seq is set. */
	u8 verified;   /* A tunnel's ClientHello, or the peer of a PATH_OWN connection, was accepted. */
	u8 many_peers; /* This UDP socket has named more than one peer. */
	u8 unused[3];
	struct process process;
};

/* A record under this key proves to our listeners that a connection or datagram came from the sandbox. */
struct orig_dst_key {
	u32 sandbox;
	be32 nonce; /* This is the SYN's sequence number, or the datagram's first four bytes. */
	u16 source_port;
	u16 protocol;
};

/* This is the original destination and process of redirected traffic, like SO_ORIGINAL_DST. */
struct orig_dst {
	struct address address;
	u32 port;
	struct process process;
};

MAP(cgroups, CGROUP_STORAGE, u64, u32, 0, 0); /* This gives a cgroup's sandbox number. */
MAP(sandboxes, HASH, u32, struct sandbox, 8192, BPF_F_NO_PREALLOC);
MAP(ledgers, HASH, u32, struct ledger, 8192, BPF_F_NO_PREALLOC);
MAP(rules, HASH, struct rule_key, struct rule, 1 << 18, BPF_F_NO_PREALLOC);
/* These two are pinned only while they hold something. ebpf_egress/kernel/programs.py says why. */
MAP(lineages, HASH, u32, struct lineage, 8192, BPF_F_NO_PREALLOC);
MAP(shares, HASH, struct rule_key, struct share, 1 << 16, BPF_F_NO_PREALLOC);
MAP(tallies, HASH, struct tally_key, struct tally, 1 << 19, BPF_F_NO_PREALLOC);
MAP(grants, HASH, struct grant_key, struct grant, 1 << 20, BPF_F_NO_PREALLOC);
MAP(names, HASH, struct name_key, u32, 1 << 19, BPF_F_NO_PREALLOC);
MAP(networks, LPM_TRIE, struct network_key, struct grant, 1 << 20, BPF_F_NO_PREALLOC);
/* These two hold the original-destination records and their eviction slots, by sandbox and slot number. They keep
 * the names under which they were first pinned.
 */
MAP(tickets, LRU_HASH, struct orig_dst_key, struct orig_dst, 1 << 16, 0);
MAP(ticket_stubs, LRU_HASH, u64, struct orig_dst_key, 1 << 16, 0);
/* This counts the events that the daemon holds only in memory, in case it dies. */
MAP(unlogged, ARRAY, u32, u64, 1, 0);
MAP(flows, SK_STORAGE, int, struct flow, 0, BPF_F_NO_PREALLOC);
/* This gives the sandbox that one of our listeners serves. */
MAP(listeners, SK_STORAGE, int, u32, 0, BPF_F_NO_PREALLOC);

/* On Linux 6.1 a key must be on the stack or in a map, and not behind a GLOBAL function's pointer. */
INLINE struct ledger *ledger_of(u32 run)
{
	return bpf_map_lookup_elem(&ledgers, &run);
}

/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* All state. These layouts are a stored format, mirrored in ebpf_egress/kernel/structs.py: pinned maps
 * outlive an upgrade. Ports are in host order, times are on the boot clock, and no struct has hidden padding.
 */
#pragma once
#include "address.h"

enum path {
	PATH_NONE,
	PATH_DIRECT,  /* address, port and budget */
	PATH_TUNNEL,  /* those, and the ClientHello's server name */
	PATH_STEERED, /* to the resolver or the broker, which debit for themselves */
	PATH_OWN,     /* between the sandbox's own processes */
	PATH_INBOUND, /* accepted under an `inbound` rule */
	PATH_STOPPED,
};

enum sandbox_flag {
	SANDBOX_OBSERVE = 1,	  /* would-be denials pass */
	SANDBOX_NETWORKS = 2,	  /* it has rules that name addresses */
	SANDBOX_FREEZES = 4,	  /* it must be frozen before it learns that its run has ended */
	SANDBOX_ADOPTED = 8,	  /* some of its sockets may be older than our hooks */
	SANDBOX_LINK_DEBITS = 16, /* its interface hook counts bytes, so its cgroup hook must not */
	SANDBOX_SPLICES = 32,	  /* its tunnels go through the broker */
};

/* What is enforced on. It holds the grants, and outlives a run when that run is reauthorized. */
struct sandbox {
	u64 cgroup_id;
	u32 number;
	u32 run;
	u32 flags;
	u16 datagram_port[2]; /* our listeners for it: IPv4, IPv6 */
	u16 stream_port[2];
	u32 narrowings; /* of its run, so that a daemon can tell if one never reached the disk */
};

enum tally_kind { TALLY_NONE, TALLY_DESTINATION, TALLY_LOOKUP, TALLY_INBOUND, TALLY_DENIAL };

/* A destination is a name's number or else an address, with a port. The last three fields are for denials. */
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
	u64 amount; /* bytes, or a denial's repeats */
	u32 contacted;
	u32 unused;
	struct tally_key older; /* a run's tallies form a list, so that reading them needs no scan */
};

enum run_state { RUN_ACTIVE, RUN_COMPLETED, RUN_EXHAUSTED, RUN_EXPIRED, RUN_REVOKED };

struct ledger {
	struct bpf_spin_lock lock; /* also guards this run's tallies and rules */
	u16 state;
	u16 reason;
	u64 deadline;
	u64 ended_at;
	u64 bytes_used, bytes_limit;
	u64 bytes_resent;
	u32 destinations_used, destinations_limit;
	u32 names_used, names_limit;
	struct tally_key refused; /* the debit that ended the run */
	u64 refused_bytes;
	u32 refused_first;
	u32 refused_rule;
	struct tally_key newest;
	u32 contact_tallies, denial_tallies;
	u64 denials;
	u64 events_lost;
	u64 resets_paced_to;
	u64 tickets_issued;
};

struct rule_key {
	u32 run;
	u32 rule; /* from 1; 0 is no rule */
};

struct rule {
	u64 expires; /* 0 once dropped */
	u64 bytes_used, bytes_limit;
};

struct grant_key {
	u32 sandbox;
	u32 name; /* 0 for what the address leads to, whichever name is meant */
	struct address address;
	u16 port;
	u16 protocol;
};

struct grant {
	u32 name;
	u32 rule;
	u32 heir; /* takes over when `rule` expires, with no help from user space */
	u32 path;
};

/* Beside TCP and UDP, the lists that `networks` holds. */
enum network_list { LIST_DENY = 256, LIST_GUARD, LIST_INBOUND };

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

/* A verdict, kept with its socket or connection. The address is the one asked for, before any NAT. */
struct flow {
	u32 sandbox;
	u32 run;
	struct address address;
	u16 port;
	u16 protocol;
	u32 name;
	u32 rule;
	u32 next_seq; /* TCP's high-water mark */
	u8 path;
	u8 reason; /* why it was stopped, or would have been */
	u8 synced; /* next_seq is set */
	u8 greeted; /* a tunnel's ClientHello, or the peer of an own connection, was accepted */
	u8 roaming; /* a UDP socket that has named more than one peer */
	u8 unused[3];
	struct process process;
};

/* Proof, for our listeners, that a connection or datagram came from the sandbox. */
struct ticket_key {
	u32 sandbox;
	be32 nonce; /* the SYN's sequence number, or the datagram's first four bytes */
	u16 source_port;
	u16 protocol;
};

struct ticket {
	struct address address;
	u32 port;
	struct process process;
};

MAP(cgroups, CGROUP_STORAGE, u64, u32, 0, 0); /* cgroup -> sandbox number */
MAP(sandboxes, HASH, u32, struct sandbox, 8192, BPF_F_NO_PREALLOC);
MAP(ledgers, HASH, u32, struct ledger, 8192, BPF_F_NO_PREALLOC);
MAP(rules, HASH, struct rule_key, struct rule, 1 << 18, BPF_F_NO_PREALLOC);
MAP(tallies, HASH, struct tally_key, struct tally, 1 << 19, BPF_F_NO_PREALLOC);
MAP(grants, HASH, struct grant_key, struct grant, 1 << 20, BPF_F_NO_PREALLOC);
MAP(names, HASH, struct name_key, u32, 1 << 19, BPF_F_NO_PREALLOC);
MAP(networks, LPM_TRIE, struct network_key, struct grant, 1 << 20, BPF_F_NO_PREALLOC);
MAP(tickets, LRU_HASH, struct ticket_key, struct ticket, 1 << 16, 0);
MAP(ticket_stubs, LRU_HASH, u64, struct ticket_key, 1 << 16, 0); /* (sandbox, turn) -> ticket */
MAP(unlogged, ARRAY, u32, u64, 1, 0); /* events that the daemon holds in memory, should it die */
MAP(flows, SK_STORAGE, int, struct flow, 0, BPF_F_NO_PREALLOC);
MAP(listeners, SK_STORAGE, int, u32, 0, BPF_F_NO_PREALLOC); /* our listener -> the sandbox that it serves */

/* On Linux 6.1 a key must be on the stack or in a map, and not behind a SHARED function's pointer. */
INLINE struct ledger *ledger_of(u32 run)
{
	return bpf_map_lookup_elem(&ledgers, &run);
}

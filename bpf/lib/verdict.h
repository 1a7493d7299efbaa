/* SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only */
/* Every hook gets its verdict from these functions. A missing entry means deny. */
#pragma once
#include "lib/budget.h"

#define DNS_PORT 53
#define API_PORT 80
/* This is 192.0.0.8, which RFC 7600 keeps from ever being a real destination. */
#define API_ADDRESS 0xc0000008

INLINE enum reason why_rule_lapsed(u32 run, u32 number, u64 now)
{
	if (!number)
		return ALLOWED;
	struct rule_key key = { run, number };
	return why_lapsed(bpf_map_lookup_elem(&rules, &key), now);
}

NOINLINE struct grant *find_grant(const struct flow *flow, u32 name, u16 port)
{
	struct grant_key key = { flow->sandbox, name, flow->address, port, port ? flow->protocol : 0 };
	return bpf_map_lookup_elem(&grants, &key);
}

NOINLINE struct grant *find_network(const struct flow *flow, u16 list, u16 port)
{
	struct network_key key = { 8 * (sizeof(key) - sizeof(u32)), flow->sandbox, port, list, flow->address };
	return bpf_map_lookup_elem(&networks, &key);
}

/* A range of ports is held as aligned blocks of 16, 256, 4096 or 65536. See ebpf_egress/model/ports.py. */
#define PORT_LEVELS 5
#define BLOCK_START(port, level) ((port) & (0xffff << 4 * (level)))
#define BLOCK_TAG(protocol, level) ((protocol) | (level) << 12)

NOINLINE struct grant *find_grant_block(const struct flow *flow, u32 name)
{
	struct grant_key key = { flow->sandbox, name, flow->address, 0, 0 };
	for (u32 level = 1; flow->port && level < PORT_LEVELS; level++) {
		key.port = BLOCK_START(flow->port, level);
		key.protocol = BLOCK_TAG(flow->protocol, level);
		struct grant *grant = bpf_map_lookup_elem(&grants, &key);
		if (grant)
			return grant;
	}
	return NULL;
}

/* Find the entry for the flow's own port, or else for the smallest block that holds it. */
NOINLINE struct grant *find_network_port(const struct flow *flow, u16 list)
{
	struct network_key key = { 8 * (sizeof(key) - sizeof(u32)), flow->sandbox, 0, 0, flow->address };
	for (u32 level = 0; flow->port && level < PORT_LEVELS; level++) {
		key.port = BLOCK_START(flow->port, level);
		key.list = BLOCK_TAG(list, level);
		struct grant *grant = bpf_map_lookup_elem(&networks, &key);
		if (grant)
			return grant;
	}
	return NULL;
}

/* Put the flow under a grant, if one of its rules still holds. */
NOINLINE enum reason take_grant(struct flow *flow, const struct grant *grant, u64 now)
{
	u32 rule = grant->rule;
	enum reason reason = why_rule_lapsed(flow->run, rule, now);
	if (reason) {
		rule = grant->fallback_rule;
		if (why_rule_lapsed(flow->run, rule, now))
			return reason;
	}
	flow->name = grant->name;
	flow->rule = rule;
	flow->path = grant->path;
	return ALLOWED;
}

/* Under --observe a would-be denial passes, but not past `deny` or the address guard. */
INLINE enum reason allow_in_observe_mode(struct flow *flow, enum reason reason)
{
	struct grant *resolved = find_grant(flow, 0, 0);
	if (find_network(flow, LIST_DENY, 0))
		return HOST_DENIED;
	if (find_network(flow, LIST_GUARD, 0))
		return ADDRESS_GUARD;
	flow->name = resolved ? resolved->name : 0;
	flow->rule = 0;
	flow->path = PATH_DIRECT;
	flow->reason = reason;
	return ALLOWED;
}

INLINE bool is_dns_or_api(const struct flow *flow)
{
	struct address api = from_ipv4(swap32(API_ADDRESS));
	return flow->port == DNS_PORT ||
	       (flow->port == API_PORT && flow->protocol == IPPROTO_TCP && same_address(&flow->address, &api));
}

/* Stall, instead of refusing, until the daemon has frozen the sandbox and an operator has decided. */
INLINE bool must_stall(const struct sandbox *sandbox, u32 run, enum reason reason)
{
	return sandbox->flags & SANDBOX_FREEZES && run == sandbox->run && ends_run(reason);
}

INLINE enum reason judge_reach(const struct sandbox *sandbox, struct flow *flow, u64 now)
{
	if (is_dns_or_api(flow)) {
		flow->path = PATH_STEERED;
		return ALLOWED;
	}

	/* The grant for port 0 is for --observe and --on-deny. Nothing can listen there. */
	struct grant *grant = flow->port ? find_grant(flow, 0, flow->port) : NULL;
	enum reason reason = grant ? take_grant(flow, grant, now) : ADDRESS_NOT_RESOLVED;

	grant = reason || flow->path == PATH_TUNNEL ? find_grant_block(flow, 0) : NULL;
	if (grant && reason)
		reason = take_grant(flow, grant, now);
	else if (grant && grant->path == PATH_DIRECT)
		take_grant(flow, grant, now);

	if (sandbox->flags & SANDBOX_NETWORKS && (reason || flow->path == PATH_TUNNEL)) {
		grant = find_network_port(flow, flow->protocol);
		if (grant && find_network(flow, LIST_DENY, 0))
			return HOST_DENIED;
		if (grant && reason)
			reason = take_grant(flow, grant, now);
		else if (grant && grant->path == PATH_DIRECT)
			take_grant(flow, grant, now);
	}
	/* Under --on-deny explain or hold, a steered grant for port 0 leads the other TCP ports to the broker. */
	if (reason == ADDRESS_NOT_RESOLVED && flow->protocol == IPPROTO_TCP && flow->port) {
		grant = find_grant(flow, 0, 0);
		if (grant && grant->path == PATH_STEERED)
			reason = take_grant(flow, grant, now);
	}
	if (flow->path == PATH_TUNNEL && sandbox->flags & SANDBOX_SPLICES)
		flow->path = PATH_STEERED;
	return reason && sandbox->flags & SANDBOX_OBSERVE ? allow_in_observe_mode(flow, reason) : reason;
}

/* Judge a new flow by its address, port and protocol. If it is allowed, set its path, name and rule. */
GLOBAL enum reason judge(const struct sandbox *sandbox, struct flow *flow)
{
	if (!sandbox || !flow)
		return UNKNOWN_FLOW;
	u64 now = bpf_ktime_get_boot_ns();
	flow->sandbox = sandbox->number;
	flow->run = sandbox->run;
	flow->name = flow->rule = flow->reason = 0;
	flow->path = PATH_NONE;
	return why_run_closed(flow->run, now) ?: judge_reach(sandbox, flow, now);
}

/* Judge a flow as if a run that stalls were open. Our listeners and the packet hooks then hold it back. */
GLOBAL enum reason judge_past_stall(const struct sandbox *sandbox, struct flow *flow)
{
	if (!sandbox || !flow)
		return UNKNOWN_FLOW;
	enum reason reason = judge(sandbox, flow);
	return must_stall(sandbox, flow->run, reason) ? judge_reach(sandbox, flow, bpf_ktime_get_boot_ns()) : reason;
}

/* Judge a connection to the sandbox. The flow holds the peer's address and the sandbox's port. */
GLOBAL enum reason judge_inbound(const struct sandbox *sandbox, struct flow *flow)
{
	if (!sandbox || !flow)
		return UNKNOWN_FLOW;
	flow->sandbox = sandbox->number;
	flow->run = sandbox->run;
	flow->path = PATH_INBOUND;

	enum reason reason = why_run_closed(flow->run, bpf_ktime_get_boot_ns());
	if (reason || find_network_port(flow, LIST_INBOUND))
		return reason;
	if (!(sandbox->flags & SANDBOX_OBSERVE) || find_network(flow, LIST_DENY, 0))
		return INBOUND_NOT_ALLOWED;
	flow->reason = INBOUND_NOT_ALLOWED;
	return ALLOWED;
}

/* Check that an open flow may go on. It needs its rule, not its grant, so reclaiming a grant cuts nothing. */
GLOBAL enum reason recheck(const struct sandbox *sandbox, struct flow *flow)
{
	if (!sandbox || !flow)
		return UNKNOWN_FLOW;
	u64 now = bpf_ktime_get_boot_ns();
	/* A reauthorization keeps its rules' numbers, so the flow's rule is now looked up in the new run. */
	if (flow->run != sandbox->run && sandbox->flags & SANDBOX_CARRIES_ON)
		flow->run = sandbox->run;
	enum reason reason = why_run_closed(flow->run, now);
	if (reason)
		return reason;
	reason = why_rule_lapsed(flow->run, flow->rule, now);
	if (!reason)
		return ALLOWED;

	/* Another rule may permit the same, with no more checks than this flow has had. */
	struct grant *grant = flow->name ? find_grant(flow, flow->name, flow->port) : find_network_port(flow, flow->protocol);
	if (!grant && flow->name)
		grant = find_grant_block(flow, flow->name);
	if (grant && (grant->path == flow->path || grant->path == PATH_DIRECT) && !take_grant(flow, grant, now))
		return ALLOWED;
	return sandbox->flags & SANDBOX_OBSERVE ? allow_in_observe_mode(flow, reason) : reason;
}

/* These programs route as Cilium's do with legacy host routing. The pod whose address ends in N is behind the link
 * with index 5000 + N, and the two ends of that link have the MACs 02:00:00:00:01:N and 02:00:00:00:02:N.
 */
#define SEC(name) __attribute__((section(name), used))
typedef unsigned char u8;
enum { PASS = 0, DROP = 2, FIRST_INDEX = 5000 };
struct sk_buff {
	unsigned skipped[10], ifindex;
};
static long (*store)(void *, unsigned, const void *, unsigned, unsigned long) = (void *)9;
static long (*redirect)(unsigned, unsigned long) = (void *)23;
static long (*load)(void *, unsigned, void *, unsigned) = (void *)26;

static inline __attribute__((always_inline)) int deliver(struct sk_buff *skb, u8 pod)
{
	u8 macs[12] = {2, 0, 0, 0, 2, pod, 2, 0, 0, 0, 1, pod};
	return store(skb, 0, macs, sizeof(macs), 0) ? DROP : redirect(FIRST_INDEX + pod, 0);
}

/* This answers ARP itself. Its verdict is final, so a program that is attached after it sees nothing. */
SEC("tc") int from_container(struct sk_buff *skb)
{
	u8 frame[42], pod = skb->ifindex - FIRST_INDEX;
	if (load(skb, 0, frame, sizeof(frame)) || frame[12] != 8 || frame[13] != 6 || frame[21] != 1)
		return PASS;
	u8 reply[21] = {2, 2, 0, 0, 0, 1, pod};
	__builtin_memcpy(reply + 7, frame + 38, 4);
	__builtin_memcpy(reply + 11, frame + 22, 10);
	return store(skb, 21, reply, sizeof(reply), 0) ? DROP : deliver(skb, pod);
}

/* This is on cilium_host, to which the node routes all of its pods. */
SEC("tc") int from_host(struct sk_buff *skb)
{
	u8 type = 0, pod = 0;
	load(skb, 12, &type, 1);
	return load(skb, type == 8 ? 33 : 53, &pod, 1) ? DROP : deliver(skb, pod);
}

char licence[] SEC("license") = "Dual BSD/GPL";

// SPDX-License-Identifier: GPL-2.0
/* Checksum offload, for IPoIB datagrams. The HCA goes by the packet's headers alone. */
#include <linux/if_ether.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <linux/udp.h>
#include <net/ip.h>
#include <net/ip6_checksum.h>

#include "vib.h"

#define IPOIB_HEADER_LEN 4

/* Offsets count from the start of the datagram. */
struct layout {
	bool is_ipv4;
	u8 protocol;
	u32 start, len;		/* of the TCP or UDP segment */
	u32 field;		/* 0 if there is no whole segment */
};

/* Returns false for anything but IP. Extension headers are not followed. */
static bool parse(const struct vib_packet *pkt, struct layout *at)
{
	const struct ipv6hdr *ip6 = (const void *)pkt->data + IPOIB_HEADER_LEN;
	const struct iphdr *ip = (const void *)ip6;
	u16 type = get_unaligned_be16(pkt->data);
	u32 end;

	*at = (struct layout) { .is_ipv4 = type == ETH_P_IP };
	if (at->is_ipv4 && ip->version == 4 && ip->ihl >= 5) {
		at->protocol = ip_is_fragment(ip) ? IPPROTO_NONE : ip->protocol;
		at->start = IPOIB_HEADER_LEN + ip->ihl * 4;
		end = IPOIB_HEADER_LEN + ntohs(ip->tot_len);
	} else if (type == ETH_P_IPV6 && ip6->version == 6) {
		at->protocol = ip6->nexthdr;
		at->start = IPOIB_HEADER_LEN + sizeof(*ip6);
		end = at->start + ntohs(ip6->payload_len);
	} else {
		return false;
	}
	if (at->start > end || end > pkt->len)
		return false;

	at->len = end - at->start;
	if (at->protocol == IPPROTO_TCP && at->len >= sizeof(struct tcphdr))
		at->field = at->start + offsetof(struct tcphdr, check);
	if (at->protocol == IPPROTO_UDP && at->len >= sizeof(struct udphdr))
		at->field = at->start + offsetof(struct udphdr, check);
	return true;
}

static __sum16 segment_checksum(const struct vib_packet *pkt, const struct layout *at)
{
	const struct ipv6hdr *ip6 = (const void *)pkt->data + IPOIB_HEADER_LEN;
	const struct iphdr *ip = (const void *)ip6;
	__wsum sum = csum_partial(pkt->data + at->start, at->len, 0);

	if (at->is_ipv4)
		return csum_tcpudp_magic(ip->saddr, ip->daddr, at->len, at->protocol, sum);
	return csum_ipv6_magic(&ip6->saddr, &ip6->daddr, at->len, at->protocol, sum);
}

static bool has_offload(const struct vib_qp *qp)
{
	u8 mode = qp->hca->checksums;

	return mode != VIB_CSUM_NONE && qp->ibqp.qp_type == IB_QPT_UD &&
	       !(mode == VIB_CSUM_KERNEL_ONLY && qp->is_user);
}

void vib_csum_fill(struct vib_qp *qp, struct vib_packet *pkt)
{
	struct iphdr *ip = (void *)pkt->data + IPOIB_HEADER_LEN;
	struct layout at;

	if (!has_offload(qp) || !parse(pkt, &at) ||
	    (!at.is_ipv4 && qp->hca->checksums == VIB_CSUM_IPV4_ONLY)) {
		qp->hca->count.tx_csum_ignored++;
		return;
	}
	if (at.is_ipv4)
		ip_send_check(ip);
	if (at.field) {
		__sum16 *field = (void *)pkt->data + at.field;

		*field = 0;
		*field = segment_checksum(pkt, &at);
		if (!*field && at.protocol == IPPROTO_UDP)
			*field = CSUM_MANGLED_0;
	}
	qp->hca->count.tx_csum_filled++;
}

bool vib_csum_verify(struct vib_qp *qp, const struct vib_packet *pkt)
{
	const struct iphdr *ip = (const void *)pkt->data + IPOIB_HEADER_LEN;
	struct layout at;

	if (!has_offload(qp) || !parse(pkt, &at) || !at.is_ipv4 || !at.field || ip->ihl != 5 ||
	    ip_fast_csum(ip, ip->ihl) || segment_checksum(pkt, &at))
		return false;
	qp->hca->count.rx_csum_ok++;
	return true;
}

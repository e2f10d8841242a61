// SPDX-License-Identifier: GPL-2.0
/*
 * The rings that a program maps, laid out as the "ipathverbs" provider expects.
 *
 * The program can write anything to them. So the HCA keeps its own index and
 * only ever publishes it, and checks the program's index each time it reads it.
 */
#include <linux/vmalloc.h>
#include <rdma/uverbs_ioctl.h>

#include "vib.h"

/* libibverbs and the kernel number this flag differently. */
#define USER_WC_IP_CSUM_OK BIT(2)

/* The producer owns the head, and the consumer the tail. One slot stays empty. */
struct ring {
	u32 head, tail;
	u8 slots[];
};

struct ring_receive {
	u64 wr_id;
	u8 num_sge;
	u8 unused[7];
	struct ib_sge sge[];
};

struct vib_mapping {
	struct rdma_user_mmap_entry entry;
	struct ring *ring;
	u32 num_slots, slot_size;
	u32 next_receive, max_sge;
};

static void *slot(const struct vib_mapping *map, u32 index)
{
	return map->ring->slots + index * map->slot_size;
}

/* The steps from one index to another. One that lies outside the ring gives 0. */
static u32 distance(const struct vib_mapping *map, u32 from, u32 to)
{
	if (to >= map->num_slots)
		return 0;
	return to >= from ? to - from : to + map->num_slots - from;
}

/* The pages stay with whoever still maps them, as after a hot unplug. */
void vib_mmap_free(struct rdma_user_mmap_entry *entry)
{
	struct vib_mapping *map = container_of(entry, struct vib_mapping, entry);

	vfree(map->ring);
	kfree(map);
}

int vib_mmap(struct ib_ucontext *context, struct vm_area_struct *vma)
{
	struct rdma_user_mmap_entry *entry = rdma_user_mmap_entry_get(context, vma);
	int err;

	if (!entry)
		return -EINVAL;
	err = remap_vmalloc_range(vma, container_of(entry, struct vib_mapping, entry)->ring, 0);
	rdma_user_mmap_entry_put(entry);
	return err;
}

void vib_unmap(struct vib_mapping *map)
{
	if (map)
		rdma_user_mmap_entry_remove(&map->entry);
}

/* Makes a ring, and answers the program with the offset at which to map it. */
static int map_ring(struct vib_mapping **result, struct ib_udata *udata, u32 size, u32 slot_size)
{
	struct ib_ucontext *context =
		container_of(udata, struct uverbs_attr_bundle, driver_udata)->context;
	size_t bytes = PAGE_ALIGN(sizeof(struct ring) + (size + 1UL) * slot_size);
	struct vib_mapping *map;
	u64 offset;
	int err;

	if (udata->outlen < sizeof(offset))
		return -EINVAL;
	map = kzalloc(sizeof(*map), GFP_KERNEL);
	if (!map)
		return -ENOMEM;
	map->num_slots = size + 1;
	map->slot_size = slot_size;
	map->ring = vmalloc_user(bytes);
	err = map->ring ? rdma_user_mmap_entry_insert(context, &map->entry, bytes) : -ENOMEM;
	if (err) {
		vib_mmap_free(&map->entry);
		return err;
	}

	offset = rdma_user_mmap_get_offset(&map->entry);
	err = ib_copy_to_udata(udata, &offset, sizeof(offset));
	if (err)
		vib_unmap(map);
	else
		*result = map;
	return err;
}

int vib_map_cq(struct vib_cq *cq, struct ib_udata *udata)
{
	return map_ring(&cq->map, udata, cq->ibcq.cqe, sizeof(struct ib_uverbs_wc));
}

void vib_mapped_cq_write(struct vib_cq *cq, u32 index, const struct vib_cqe *cqe)
{
	const struct ib_wc *wc = &cqe->wc;

	*(struct ib_uverbs_wc *)slot(cq->map, index) = (struct ib_uverbs_wc) {
		.wr_id = wc->wr_id,
		.status = wc->status,
		.opcode = wc->opcode,
		.byte_len = wc->byte_len,
		.ex.imm_data = wc->ex.imm_data,
		.qp_num = cqe->qpn,
		.src_qp = wc->src_qp,
		.wc_flags = (wc->wc_flags & (IB_WC_GRH | IB_WC_WITH_IMM)) |
			    (wc->wc_flags & IB_WC_IP_CSUM_OK ? USER_WC_IP_CSUM_OK : 0),
		.pkey_index = wc->pkey_index,
		.slid = wc->slid,
		.sl = wc->sl,
		.dlid_path_bits = wc->dlid_path_bits,
		.port_num = wc->port_num,
	};
}

void vib_mapped_cq_publish(struct vib_cq *cq, u32 head)
{
	smp_store_release(&cq->map->ring->head, head);
}

/* How many of the CQ's entries the program has taken. */
u32 vib_mapped_cq_polled(const struct vib_cq *cq)
{
	u32 polled = distance(cq->map, cq->first, smp_load_acquire(&cq->map->ring->tail));

	return polled <= cq->used ? polled : 0;
}

int vib_map_rq(struct vib_mapping **map, struct ib_udata *udata, u32 size, u32 max_sge)
{
	int err = map_ring(map, udata, size,
			   sizeof(struct ring_receive) + max_sge * sizeof(struct ib_sge));

	if (!err)
		(*map)->max_sge = max_sge;
	return err;
}

/* The provider knows nothing of states, so a ring that must refuse requests is made to look full. */
void vib_mapped_rq_reset(struct vib_mapping *map, bool open)
{
	map->next_receive = 0;
	WRITE_ONCE(map->ring->head, 0);
	WRITE_ONCE(map->ring->tail, open ? 0 : 1 % map->num_slots);
}

u32 vib_mapped_rq_waiting(const struct vib_mapping *map)
{
	return map ? distance(map, map->next_receive, smp_load_acquire(&map->ring->head)) : 0;
}

/* Moves the oldest request, if there is one, to a QP's own queue, which must be empty. */
bool vib_mapped_rq_fetch(struct vib_mapping *map, struct vib_wq *rq)
{
	const struct ring_receive *request;
	struct vib_wqe *wqe;
	u8 num_sge;

	if (!vib_mapped_rq_waiting(map))
		return false;
	request = slot(map, map->next_receive);
	num_sge = READ_ONCE(request->num_sge);

	wqe = vib_wq_slot(rq, rq->head++);
	wqe->wr_id = request->wr_id;
	/* A request with too many parts becomes a buffer that nothing fits in. */
	wqe->num_sge = num_sge <= map->max_sge ? num_sge : 0;
	memcpy(wqe->sge, request->sge, wqe->num_sge * sizeof(*wqe->sge));

	if (++map->next_receive == map->num_slots)
		map->next_receive = 0;
	smp_store_release(&map->ring->tail, map->next_receive);
	return true;
}

// SPDX-License-Identifier: GPL-2.0
/* Shared receive queues, which only programs get. */
#include "vib.h"

int vib_create_srq(struct ib_srq *ibsrq, struct ib_srq_init_attr *init, struct ib_udata *udata)
{
	const struct ib_device_attr *most = &ibsrq->device->attrs;
	struct vib_hca *hca = to_hca(ibsrq->device);
	struct vib_srq *srq = to_vsrq(ibsrq);
	int err;

	/* ib_ipoib would fill one with 16 MiB for connected mode, which needs RC. */
	if (!udata || init->srq_type != IB_SRQT_BASIC)
		return -EOPNOTSUPP;
	if (!init->attr.max_wr || init->attr.max_wr > most->max_srq_wr ||
	    !init->attr.max_sge || init->attr.max_sge > most->max_srq_sge)
		return -EINVAL;

	srq->attr.max_wr = init->attr.max_wr;
	srq->attr.max_sge = init->attr.max_sge;
	if (atomic_inc_return(&hca->num_srqs) > most->max_srq)
		err = -ENOMEM;
	else
		err = vib_map_rq(&srq->map, udata, srq->attr.max_wr, srq->attr.max_sge);
	if (err)
		atomic_dec(&hca->num_srqs);
	return err;
}

/* mlx4 and mlx5 cannot resize an SRQ, and refuse a limit above its size. */
int vib_modify_srq(struct ib_srq *ibsrq, struct ib_srq_attr *attr, enum ib_srq_attr_mask mask,
		   struct ib_udata *udata)
{
	struct vib_srq *srq = to_vsrq(ibsrq);

	if (mask & ~IB_SRQ_LIMIT)
		return -EINVAL;
	if (!mask)
		return 0;
	if (attr->srq_limit > srq->attr.max_wr)
		return -EINVAL;
	spin_lock_irq(&vib_lock);
	srq->attr.srq_limit = attr->srq_limit;
	spin_unlock_irq(&vib_lock);
	return 0;
}

int vib_query_srq(struct ib_srq *ibsrq, struct ib_srq_attr *attr)
{
	spin_lock_irq(&vib_lock);
	*attr = to_vsrq(ibsrq)->attr;
	spin_unlock_irq(&vib_lock);
	return 0;
}

/* The core refuses with EBUSY while a QP uses the SRQ. */
int vib_destroy_srq(struct ib_srq *ibsrq, struct ib_udata *udata)
{
	vib_unmap(to_vsrq(ibsrq)->map);
	atomic_dec(&to_hca(ibsrq->device)->num_srqs);
	return 0;
}

/* Moves the oldest request, if there is one, to the queue of a QP that has a packet for it. */
bool vib_srq_fetch(struct vib_srq *srq, struct vib_wq *rq)
{
	struct ib_event event = {
		.device = srq->ibsrq.device,
		.element.srq = &srq->ibsrq,
		.event = IB_EVENT_SRQ_LIMIT_REACHED,
	};

	if (!vib_mapped_rq_fetch(srq->map, rq))
		return false;
	if (vib_mapped_rq_waiting(srq->map) < srq->attr.srq_limit) {
		srq->attr.srq_limit = 0;
		if (srq->ibsrq.event_handler)
			srq->ibsrq.event_handler(&event, srq->ibsrq.srq_context);
	}
	return true;
}

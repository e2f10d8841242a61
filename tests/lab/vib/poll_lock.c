// SPDX-License-Identifier: GPL-2.0
/*
 * The lock under which the "ipathverbs" provider polls a mapped CQ.
 *
 * The Mellanox providers remove a QP's completions under such a lock, so other
 * threads may poll meanwhile. Ours removes nothing, so the driver does it, and
 * has to take the lock in the program's own memory.
 */
#include <linux/delay.h>
#include <linux/mm.h>
#include <linux/uaccess.h>

#include "vib.h"

/* The provider's CQ on x86-64: struct ibv_cq, the ring's address, and a pthread_spinlock_t. */
struct provider_cq {
	u64 context, channel, cq_context;
	u32 handle, cqe;
	u8 events[96];
	u64 ring;
	u32 lock;
};

/* These are the values of glibc's spin lock on x86. */
#define UNLOCKED	1
#define LOCKED		0

/* The address of the lock, or 0 unless the caller is the program that made the CQ. */
static unsigned long find_lock(const struct vib_cq *cq)
{
	/* The core keeps this type private, but it starts with the public one. */
	const struct ib_uobject *object = (const struct ib_uobject *)cq->ibcq.uobject;
	struct provider_cq seen;

	if (current->mm != cq->creator ||
	    copy_from_user(&seen, u64_to_user_ptr(object->user_handle), sizeof(seen)) ||
	    seen.handle != object->id || seen.cqe != cq->ibcq.cqe)
		return 0;
	return object->user_handle + offsetof(struct provider_cq, lock);
}

/* Gives the lock, or NULL if it cannot be found or its holder keeps it for a second. */
u32 *vib_poll_lock(const struct vib_cq *cq)
{
	unsigned long address = find_lock(cq), deadline = jiffies + HZ;
	struct page *page;
	u32 *lock;

	if (!address || !IS_ALIGNED(address, sizeof(*lock)) ||
	    pin_user_pages_fast(address, 1, FOLL_WRITE, &page) != 1)
		return NULL;
	lock = page_address(page) + offset_in_page(address);
	while (cmpxchg(lock, UNLOCKED, LOCKED) != UNLOCKED) {
		if (time_after(jiffies, deadline)) {
			unpin_user_page(page);
			return NULL;
		}
		usleep_range(10, 50);
	}
	return lock;
}

void vib_poll_unlock(u32 *lock)
{
	smp_store_release(lock, UNLOCKED);
	unpin_user_page(virt_to_page(lock));
}

/* A library to preload, which hides from a program what Linux has gained since 4.18. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/if_tun.h>
#include <linux/rtnetlink.h>
#include <linux/seccomp.h>
#include <net/if.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* These are the newest system call and the newest netlink attributes that 4.18 has. */
#define LAST_CALL SYS_rseq
#define LAST_LINK_ATTRIBUTE IFLA_NEW_IFINDEX
#define LAST_ADDRESS_ATTRIBUTE IFA_RT_PRIORITY
#define LAST_ROUTE_ATTRIBUTE RTA_DPORT

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP_UNLESS(test, value, count) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, 0, count)
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))

/* A filter also sees the calls that do not go through the C library. */
__attribute__((constructor)) static void refuse_newer_calls(void)
{
	struct sock_filter code[] = {
		LOAD(nr), SKIP_UNLESS(BPF_JGT, LAST_CALL, 1),
		FAIL(ENOSYS),

		LOAD(nr), SKIP_UNLESS(BPF_JEQ, SYS_ioctl, 3),
		LOAD(args[1]), SKIP_UNLESS(BPF_JEQ, TUNSETCARRIER, 1),
		FAIL(EINVAL),

		LOAD(nr), SKIP_UNLESS(BPF_JEQ, SYS_setsockopt, 5),
		LOAD(args[1]), SKIP_UNLESS(BPF_JEQ, SOL_NETLINK, 3),
		LOAD(args[2]), SKIP_UNLESS(BPF_JGE, NETLINK_GET_STRICT_CHK, 1),
		FAIL(ENOPROTOOPT),

		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { sizeof code / sizeof *code, code };

	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
		abort();
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list arguments;

	va_start(arguments, request);
	struct ifreq *argument = va_arg(arguments, void *);
	va_end(arguments);

	if (request == TUNSETIFF)
		argument->ifr_flags &= ~IFF_NO_CARRIER;
	return syscall(SYS_ioctl, fd, request, argument);
}

static int is_routing_socket(int fd)
{
	int domain = -1, protocol = -1;
	socklen_t size = sizeof(int);

	getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size);
	getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &size);
	return domain == AF_NETLINK && protocol == NETLINK_ROUTE;
}

/* Gives the newer attributes the type 0, which both sides ignore. */
static void blank_attributes(struct nlmsghdr *message, size_t header_size, int last)
{
	struct rtattr *attribute = (void *)((char *)NLMSG_DATA(message) + NLMSG_ALIGN(header_size));
	int left = NLMSG_PAYLOAD(message, header_size);

	for (; RTA_OK(attribute, left); attribute = RTA_NEXT(attribute, left))
		if ((attribute->rta_type & NLA_TYPE_MASK) > last)
			attribute->rta_type = 0;
}

static void blank_messages(struct nlmsghdr *message, int left)
{
	for (; NLMSG_OK(message, left); message = NLMSG_NEXT(message, left)) {
		switch (message->nlmsg_type) {
		case RTM_NEWLINK ... RTM_SETLINK:
			blank_attributes(message, sizeof(struct ifinfomsg), LAST_LINK_ATTRIBUTE);
			break;
		case RTM_NEWADDR ... RTM_GETADDR:
			blank_attributes(message, sizeof(struct ifaddrmsg), LAST_ADDRESS_ATTRIBUTE);
			break;
		case RTM_NEWROUTE ... RTM_GETROUTE:
			blank_attributes(message, sizeof(struct rtmsg), LAST_ROUTE_ATTRIBUTE);
			break;
		}
	}
}

ssize_t send(int fd, const void *bytes, size_t size, int flags)
{
	if (!is_routing_socket(fd))
		return syscall(SYS_sendto, fd, bytes, size, flags, NULL, 0);

	struct nlmsghdr copy[size / sizeof(struct nlmsghdr) + 1];

	blank_messages(memcpy(copy, bytes, size), size);
	return syscall(SYS_sendto, fd, copy, size, flags, NULL, 0);
}

ssize_t recvfrom(int fd, void *bytes, size_t size, int flags, struct sockaddr *from, socklen_t *from_size)
{
	ssize_t received = syscall(SYS_recvfrom, fd, bytes, size, flags, from, from_size);

	if (received > 0 && (size_t)received <= size && is_routing_socket(fd))
		blank_messages(bytes, received);
	return received;
}

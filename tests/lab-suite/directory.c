/* A name service whose server is at 10.0.0.1, and which knows only the group "far". */
#include <arpa/inet.h>
#include <fcntl.h>
#include <grp.h>
#include <nss.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* It waits for the server, as LDAP's client does. The file shows whether the caller is confined. */
static void ask_server(void)
{
	struct sockaddr_in server = { AF_INET, htons(2049), { htonl(0x0a000001) } };
	char trace[32];
	int refused;

	snprintf(trace, sizeof trace, "/var/tmp/asked-by-%u", geteuid());
	close(creat(trace, 0600));
	do {
		int fd = socket(AF_INET, SOCK_STREAM, 0);

		refused = connect(fd, (struct sockaddr *)&server, sizeof server);
		close(fd);
	} while (refused && !sleep(1));
}

enum nss_status _nss_directory_initgroups_dyn(void)
{
	ask_server();
	return NSS_STATUS_NOTFOUND;
}

enum nss_status _nss_directory_getgrnam_r(const char *name, struct group *group)
{
	static char *nobody[1];

	ask_server();
	*group = (struct group) { "far", "x", 4242, nobody };
	return strcmp(name, "far") ? NSS_STATUS_NOTFOUND : NSS_STATUS_SUCCESS;
}

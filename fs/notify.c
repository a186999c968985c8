#include "fs/notify.h"

#include <sys/socket.h>
#include <sys/un.h>

#include "core/base/error.h"

static struct sockaddr_un manager = {AF_UNIX};
static size_t path_length;

void notify_start(void)
{
    const char *path = getenv("NOTIFY_SOCKET");
    if (path && (*path == '/' || *path == '@') && strlen(path) <= sizeof(manager.sun_path)) {
        path_length = strlen(path);
        memcpy(manager.sun_path, path, path_length);
        if (*path == '@') /* an abstract name */
            manager.sun_path[0] = '\0';
    } else if (path) {
        log_line("NOTIFY_SOCKET does not name a unix socket: %s", path);
    }
    unsetenv("NOTIFY_SOCKET");
}

void notify(const char *assignments)
{
    if (!path_length)
        return;
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || sendto(fd, assignments, strlen(assignments), 0, (struct sockaddr *)&manager,
                         (socklen_t)(offsetof(struct sockaddr_un, sun_path) + path_length)) < 0)
        log_line("cannot notify the service manager: %s", strerror(errno));
}

#include "fs/server.h"

#include <fcntl.h>

#include "core/service/rescan.h"
#include "core/service/routes.h"
#include "core/service/store.h"
#include "fs/operations.h"
#include "fs/streams.h"
#include "udev/hotplug.h"
#include "udev/pci.h"

static struct fuse_session *session;

static void on_request(struct watch *watch, uint32_t events)
{
    static struct fuse_buf request;
    (void)watch;
    (void)events;
    int size = fuse_session_receive_buf(session, &request);
    if (size > 0)
        fuse_session_process_buf(session, &request);
    if ((size <= 0 && size != -EAGAIN && size != -EINTR) || fuse_session_exited(session))
        loop_quit(EXIT_SUCCESS);
}

static void on_settled(struct completion *completion, const struct error *error)
{
    (void)completion;
    (void)error;
    message_send(PARENT_FD, &(struct letter){.type = SERVER_READY});
}

static int start_session(int fuse, struct error *error)
{
    static struct watch watch = {.ready = on_request};
    struct fuse_args arguments = FUSE_ARGS_INIT(1, (char *[]){"shardfs"});
    AUTO_FREE char *path = format("/dev/fd/%d", fuse);
    session = fuse_session_new(&arguments, &operations, sizeof(operations), NULL);
    fuse_opt_free_args(&arguments);
    if (!session || fuse_session_mount(session, path) < 0)
        return FAIL(error, EIO, "the server cannot take over the FUSE connection");
    fcntl(fuse, F_SETFL, O_NONBLOCK);
    watch.fd = fuse;
    loop_watch(&watch, EPOLLIN);
    return 0;
}

static int start(struct error *error)
{
    static struct completion settled = {on_settled};
    AUTO_MESSAGE message = {0};
    if (message_receive(PARENT_FD, &message) < 0)
        return FAIL(error, EPIPE, "the keeper has gone");
    const struct server_request *request = message.data;
    settings = request->settings;
    TRY(store_open(settings.state_directory, error));
    TRY(start_session(take_fd(&message.fds[0]), error));
    items_listen(streams_notify);
    routes_start();
    /* Listening starts before the first census, so that nothing falls between them. */
    struct error deaf;
    if (hotplug_start(&(struct hotplug_handlers){rescan_after_removal, rescan_soon},
                      request->rescan_on, &deaf) < 0)
        log_line("%s; only the periodic rescan will notice them", deaf.text);
    rescan_start(pci_list);
    adapters_when_settled(&settled);
    return 0;
}

int server_main(void)
{
    struct error error;
    if (start(&error) == 0)
        return loop_run();
    message_send(PARENT_FD, &(struct letter){SERVER_FAILED, .data = &error, .size = sizeof(error)});
    return EXIT_FAILURE;
}

#include "core/opener/opener.h"

#include "core/base/child.h"
#include "core/base/system.h"
#include "core/base/text.h"
#include "core/opener/companions.h"
#include "core/opener/feed.h"
#include "core/opener/headers.h"

/* The process serves one job, and these last as long as it does. */
static struct message request;
static struct manifest manifest;
static struct view view;
static struct plan plan;

static bool has_problems(void)
{
    EACH (shard, plan.shards)
        if (shard->problem)
            return true;
    return false;
}

/* That of the first file with tensors, or NULL. */
static char *checkpoint_folder(void)
{
    EACH (shard, plan.shards)
        if (shard->header_bytes)
            return directory_name(plan_text(&plan, shard->path));
    return NULL;
}

static int read_model(struct model *model, struct error *error)
{
    AUTO_FREE char *folder = checkpoint_folder(),
                   *path = path_join(folder ? folder : "", "config.json");
    AUTO_BUFFER text = {0};
    int result = view_read(&view, path, 16 * MIB, &text);
    if (result == -ENOENT)
        return 0;
    if (result < 0 || model_parse(buffer_text(&text), text.size, model, error) < 0)
        return FAIL(error, EINVAL, "%s: %s", path, result < 0 ? view_cause(result) : error->text);
    return 0;
}

static int make_plan(const struct devices *devices, struct error *error)
{
    SCOPED(listing_free) struct listing listing = {&view, &manifest, &plan};
    SCOPED(catalog_free) struct catalog catalog = {0};
    TRY(list_sources(&listing, error));
    if (manifest.op == OP_DIGEST)
        return plan_digest(devices, &plan, error);
    if (!manifest.raw)
        read_headers(&listing, &catalog);
    if (has_problems())
        return 0; /* the plan reports them */
    if (!plan.shards.count)
        return FAIL(error, ENOENT, "%s holds no file", manifest.sources.at[0].path);
    if (manifest.raw)
        return plan_raw(&manifest, devices, &plan, error);
    struct model model = {0};
    if (manifest.mesh.tp > 1 || manifest.mesh.pp > 1)
        TRY(read_model(&model, error));
    return plan_tensors(&manifest, devices, &catalog, &model, &plan, error);
}

static int send_file(uint32_t type, int fd, struct error *error)
{
    AUTO_CLOSE int file = fd;
    if (file < 0)
        return FAIL(error, -file, "cannot store the job's plan: %s", strerror(-file));
    message_send(PARENT_FD, &(struct letter){type, .fds = &file, .fd_count = 1});
    return 0;
}

static void *serve_feed(void *argument)
{
    AUTO_CLOSE int socket = (int)(intptr_t)argument;
    feed_serve(socket, &view, &plan);
    return NULL;
}

static void *receive_feeds(void *unused)
{
    (void)unused;
    for (;;) {
        AUTO_MESSAGE message = {0};
        struct error error;
        if (message_receive(PARENT_FD, &message) < 0 ||
            start_detached_thread(serve_feed, (void *)(intptr_t)take_fd(&message.fds[0]), &error) <
                0)
            _exit(EXIT_FAILURE);
    }
}

static int serve(struct error *error)
{
    const struct opener_request *asked = request.data;
    TRY(caller_become(&asked->caller, error));
    enter_role("opener");
    view = (struct view){request.fds[0], asked->caller.cwd, asked->own_mount};
    TRY(manifest_parse((const char *)(asked + 1), request.header.size - sizeof(*asked), &manifest,
                       error));
    TRY(make_plan(&asked->devices, error));
    TRY(start_detached_thread(receive_feeds, NULL, error));
    TRY(send_file(OPENER_PLAN, plan_seal(&plan), error));
    if (manifest.op != OP_LOAD)
        return 0;

    AUTO_FREE char *folder = checkpoint_folder();
    return send_file(OPENER_COMPANIONS, companions_pack(&view, folder), error);
}

int opener_main(void)
{
    struct error error;
    if (message_receive(PARENT_FD, &request) < 0)
        return EXIT_FAILURE;
    if (serve(&error) < 0)
        message_send(PARENT_FD,
                     &(struct letter){OPENER_ERROR, .data = &error, .size = sizeof(error)});
    for (;;)
        pause(); /* until the server ends it with the job */
}

#include "core/opener/opener.h"

#include "core/base/child.h"
#include "core/base/system.h"
#include "core/base/text.h"
#include "core/lora/merge.h"
#include "core/opener/companions.h"
#include "core/opener/feed.h"
#include "core/opener/headers.h"
#include "core/opener/layout.h"
#include "core/opener/peft.h"

/* The process serves one job, and these last as long as it does. */
static struct message request;
static struct manifest manifest;
static struct view view;
static struct plan plan;
static struct buffer script;
static char *folder; /* of the first file with tensors, or NULL */

static bool has_problems(void)
{
    EACH (shard, plan.shards)
        if (shard->problem)
            return true;
    return false;
}

static void find_folder(const struct listing *listing)
{
    for (size_t i = 0; !folder && i < plan.shards.count; i++)
        if (plan.shards.at[i].header_bytes && !(manifest.lora && listing->incidental.at[i]))
            folder = directory_name(plan_text(&plan, plan.shards.at[i].path));
}

static int read_model(struct model *model, struct error *error)
{
    AUTO_FREE char *path = path_join(folder ? folder : "", "config.json");
    AUTO_BUFFER text = {0};
    int result = view_read_document(&view, path, MAX_CONFIG_BYTES, &text, error);
    if (result == -ENOENT)
        return 0;
    if (result < 0 || model_parse(buffer_text(&text), text.size, model, error) < 0)
        return FAIL(error, EINVAL, "%s: %s", path, error->text);
    return 0;
}

static int make_plan(const struct devices *devices, struct error *error)
{
    SCOPED(listing_free) struct listing listing = {&view, &manifest, &plan};
    SCOPED(catalog_free) struct catalog catalog = {0};
    TRY(list_sources(&listing, error));
    if (manifest.op == OP_DIGEST)
        return plan_digest(devices, &plan, error);
    SCOPED(lora_free) struct lora lora = {0};
    uint32_t lora_shard = manifest.lora ? list_lora(&listing, manifest.lora, &lora) : 0;
    if (!manifest.raw)
        read_headers(&listing, &catalog);
    find_folder(&listing);
    if (has_problems())
        return 0; /* the plan reports them */
    if (!plan.shards.count)
        return FAIL(error, ENOENT, "%s holds no file", manifest.sources.at[0].path);
    if (manifest.raw)
        return plan_raw(&manifest, devices, &plan, error);
    struct model model = {0};
    if (manifest.mesh.tp > 1 || manifest.mesh.pp > 1 || manifest.lora)
        TRY(read_model(&model, error));
    if (manifest.lora && lora_match(&lora, &catalog, &model, error) < 0) {
        shard_fail(&plan, lora_shard, error->text);
        return 0;
    }
    struct merge merge = {&lora, &plan, &script};
    return plan_tensors(&manifest, devices, &catalog, &model, manifest.lora ? &merge : NULL, &plan,
                        error);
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
    if (script.size)
        TRY(send_to_parent(OPENER_SCRIPT, sealed_file("shardfs-script", script.data, script.size),
                           "store the job's script", error));
    TRY(send_to_parent(OPENER_PLAN, plan_seal(&plan), "store the job's plan", error));
    if (manifest.op != OP_LOAD)
        return 0;
    return send_to_parent(OPENER_COMPANIONS, companions_pack(&view, folder),
                          "copy the checkpoint's config and tokenizer files", error);
}

int opener_main(void)
{
    struct error error;
    enter_role("spare");
    if (message_receive(PARENT_FD, &request) < 0)
        return EXIT_FAILURE;
    if (serve(&error) < 0)
        message_send(PARENT_FD,
                     &(struct letter){OPENER_ERROR, .data = &error, .size = sizeof(error)});
    for (;;)
        pause(); /* until the server ends it with the job */
}

#include "fs/commands.h"

#include <strings.h>

#include "core/base/text.h"
#include "core/service/rescan.h"
#include "core/service/routes.h"

#define MOUNT ITEM_KINDS

struct script {
    struct completion step, *asker;
    enum item_kind kind;
    uint32_t serial;
    struct writer writer;
    char *text, *rest;
    /* Of the line in hand. */
    struct item *item;
    char *arguments;
};

static int settle(struct script *script)
{
    adapters_when_settled(&script->step);
    return PENDING;
}

static int do_rescan(struct script *script, struct error *error)
{
    (void)error;
    rescan_now();
    return settle(script);
}

static int do_drain(struct script *script, struct error *error)
{
    return adapter_set_wish(as_adapter(script->item), STATE_DRAINING, error);
}

static int do_offline(struct script *script, struct error *error)
{
    return adapter_set_wish(as_adapter(script->item), STATE_OFFLINE, error);
}

static int do_online(struct script *script, struct error *error)
{
    struct adapter *adapter = as_adapter(script->item);
    TRY(adapter_set_wish(adapter, STATE_READY, error));
    return adapter->loss.code ? do_rescan(script, error) : settle(script);
}

static int do_calibrate(struct script *script, struct error *error)
{
    return route_calibrate(as_route(script->item), script->arguments, &script->step, error);
}

static int do_run(struct script *script, struct error *error)
{
    return job_run(as_job(script->item), script->writer, error);
}

static int do_cancel(struct script *script, struct error *error)
{
    return job_cancel(as_job(script->item), &script->step, error);
}

static int do_verify(struct script *script, struct error *error)
{
    return job_verify(as_job(script->item), &script->step, error);
}

static const struct command {
    enum item_kind kind;
    const char *verb;
    int (*run)(struct script *script, struct error *error);
    const char *arguments;
} commands[] = {
    {MOUNT, "rescan", do_rescan},
    {ITEM_ADAPTER, "drain", do_drain},
    {ITEM_ADAPTER, "offline", do_offline},
    {ITEM_ADAPTER, "online", do_online},
    {ITEM_ROUTE, "calibrate", do_calibrate, " [ADAPTER[=WEIGHT] ...]"},
    {ITEM_JOB, "run", do_run},
    {ITEM_JOB, "cancel", do_cancel},
    {ITEM_JOB, "verify", do_verify},
};

void commands_list(const struct item *item, struct buffer *out)
{
    for (const struct command *command = commands; command < commands + COUNT(commands); command++)
        if (command->kind == (item ? item->kind : MOUNT))
            buffer_printf(out, "%s%s\n", command->verb,
                          command->arguments ? command->arguments : "");
}

static int run_line(struct script *script, char *line, struct error *error)
{
    script->arguments = line;
    const char *verb = strsep(&script->arguments, " \t");
    AUTO_BUFFER known = {0};
    for (const struct command *command = commands; command < commands + COUNT(commands);
         command++) {
        if (command->kind != script->kind)
            continue;
        buffer_printf(&known, "%s%s", known.size ? ", " : "", command->verb);
        if (strcasecmp(verb, command->verb) != 0)
            continue;
        if (script->arguments && !command->arguments)
            return FAIL(error, EINVAL, "%s takes no arguments", command->verb);
        if (!script->arguments)
            script->arguments = line + strlen(line);
        return command->run(script, error);
    }
    return FAIL(error, EINVAL, "unknown command '%s'; this ctl takes %s", verb,
                buffer_text(&known));
}

static void advance(struct completion *step, const struct error *failure)
{
    struct script *script = CONTAINER(step, struct script, step);
    struct error error = failure ? *failure : (struct error){0};
    script->item = script->kind == MOUNT ? NULL : item_numbered(script->kind, script->serial);
    for (char *line; !error.code && (script->item || script->kind == MOUNT) &&
                     (line = strsep(&script->rest, "\n"));) {
        line = trim((char *)skip_byte_order_mark(line));
        int result = *line ? run_line(script, line, &error) : 0;
        if (result == PENDING)
            return;
        error.code = result;
    }
    if (script->item)
        item_answer(script->item, error.code, &error);
    else if (error.code)
        log_line("ctl: %s", error.text);
    script->asker->done(script->asker, error.code ? &error : NULL);
    free(script->text);
    free(script);
}

void commands_run(struct item *item, const char *text, size_t size, struct writer writer,
                  struct completion *completion)
{
    struct script *script = NEW(struct script, 1);
    *script = (struct script){
        {advance}, completion, item ? item->kind : MOUNT, item ? item->serial : 0, writer};
    script->text = script->rest = duplicate(text, size);
    advance(&script->step, NULL);
}

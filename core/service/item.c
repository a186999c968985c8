#include "core/service/item.h"

#include "core/base/system.h"
#include "core/service/settings.h"

struct settings settings;
struct items items[ITEM_KINDS];

static uint32_t last_serial;
static struct record serials_record;
static void (*listener)(const struct item *item);

const char *state_name(enum state state)
{
#define STATE_WORD(name, word) word,
    static const char *const words[] = {STATES(STATE_WORD)};
    return words[state];
}

const char *item_kind_name(enum item_kind kind)
{
    static const char *const words[] = {"adapter", "route", "job"};
    return words[kind];
}

void items_listen(void (*function)(const struct item *item))
{
    listener = function;
}

static void describe_serials(struct record *record, struct fields *fields)
{
    (void)record;
    KEEP(fields, last_serial);
}

void items_restore(void)
{
    static const struct record_type type = {RECORD_SERIALS, describe_serials};
    record_restore_or_keep(&serials_record, &type);
}

void item_describe(struct item *item, struct fields *fields)
{
    KEEP(fields, item->kind);
    KEEP(fields, item->serial);
    KEEP(fields, item->name);
    KEEP(fields, item->state);
    keep_error(fields, &item->reason);
    keep_error(fields, &item->refusal);
    KEEP(fields, item->uid);
    KEEP(fields, item->gid);
    KEEP(fields, item->mode);
    KEEP(fields, item->changed);
    if (is_restoring(fields))
        PUSH(items[item->kind].list, item);
}

void item_add(struct item *item, enum item_kind kind, const char *name,
              const struct record_type *type)
{
    *item = (struct item){.kind = kind,
                          .serial = ++last_serial,
                          .state = STATE_REMOVED,
                          .uid = geteuid(),
                          .gid = getegid(),
                          .mode = 0755};
    SET_TEXT(item->name, "%s", name);
    PUSH(items[kind].list, item);
    record_keep(&item->record, type);
    record_touch(&serials_record);
}

void item_remove(struct item *item)
{
    item_set_state(item, STATE_REMOVED, "");
    REMOVE(items[item->kind].list, item);
    record_forget(&item->record);
}

struct item *item_named(enum item_kind kind, const char *name)
{
    EACH (item, items[kind].list)
        if (equal((*item)->name, name))
            return *item;
    return NULL;
}

static int compare_serial(const void *serial, const void *item)
{
    return COMPARE(*(const uint32_t *)serial, (*(struct item *const *)item)->serial);
}

struct item *item_numbered(enum item_kind kind, uint32_t serial)
{
    if (kind != ITEM_ADAPTER && items[kind].list.count) { /* these are in the order of making */
        struct item **found = bsearch(&serial, items[kind].list.at, items[kind].list.count,
                                      sizeof(struct item *), compare_serial);
        return found ? *found : NULL;
    }
    EACH (item, items[kind].list)
        if ((*item)->serial == serial)
            return *item;
    return NULL;
}

void item_set_state(struct item *item, enum state state, const char *reason)
{
    struct error line;
    error_set(&line, *reason ? -EIO : 0, "%s", reason);
    if (item->state == state && equal(item->reason.text, line.text))
        return;
    record_touch(&item->record);
    item->state = state;
    item->reason = line;
    item->changed = unix_time();
    error_clear(&item->refusal);
    if (*reason && state != STATE_INELIGIBLE)
        log_line("%s %s is %s: %s", item_kind_name(item->kind), item->name, state_name(state),
                 reason);
    if (listener)
        listener(item);
}

int item_answer(struct item *item, int result, const struct error *error)
{
    if (result < 0 || item->refusal.code)
        record_touch(&item->record);
    if (result < 0)
        item->refusal = *error;
    else
        error_clear(&item->refusal);
    return result;
}

const char *item_error(const struct item *item)
{
    return item->refusal.code ? item->refusal.text : item->reason.text;
}

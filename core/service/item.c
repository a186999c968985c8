#include "core/service/item.h"

#include "core/base/system.h"
#include "core/service/settings.h"

struct settings settings;
struct items items[ITEM_KINDS];

static uint32_t last_serial;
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

void item_add(struct item *item, enum item_kind kind, const char *name)
{
    *item = (struct item){.kind = kind,
                          .serial = ++last_serial,
                          .state = STATE_REMOVED,
                          .uid = geteuid(),
                          .gid = getegid(),
                          .mode = 0755};
    SET_TEXT(item->name, "%s", name);
    PUSH(items[kind].list, item);
}

void item_remove(struct item *item)
{
    item_set_state(item, STATE_REMOVED, "");
    REMOVE(items[item->kind].list, item);
}

struct item *item_named(enum item_kind kind, const char *name)
{
    EACH (item, items[kind].list)
        if (equal((*item)->name, name))
            return *item;
    return NULL;
}

struct item *item_numbered(enum item_kind kind, uint32_t serial)
{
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

#include "core/service/adapters.h"

#include <sys/utsname.h>

#include "core/backend/backend.h"
#include "core/base/text.h"
#include "core/census/cuda_discovery.h"
#include "core/service/gauges.h"
#include "core/service/jobs.h"
#include "core/service/rescan.h"
#include "core/service/routes.h"
#include "core/service/settings.h"
#include "core/service/workers.h"

#define LONGEST_PROBE_PAUSE (60 * SECOND)

static struct census last_failures;
static bool had_census, had_gpus;
static uint32_t host_count;
static uint64_t host_capacity;
static struct record census_record;
static VECTOR(struct completion *) waiting;

static void describe_adapter(struct record *record, struct fields *fields)
{
    struct adapter *adapter = CONTAINER(record, struct adapter, item.record);
    item_describe(&adapter->item, fields);
    KEEP(fields, adapter->exposure);
    KEEP(fields, adapter->wish);
    keep_error(fields, &adapter->loss);
    keep_error(fields, &adapter->fault);
    KEEP(fields, adapter->was_eligible);
    KEEP(fields, adapter->position);
    KEEP(fields, adapter->is_in_default);
    KEEP(fields, adapter->timing);
    KEEP(fields, adapter->readings); /* they decide which files it has */
}

static void describe_census(struct record *record, struct fields *fields)
{
    (void)record;
    size_t failures = last_failures.failures.count;
    KEEP(fields, had_census);
    KEEP(fields, had_gpus);
    KEEP(fields, host_count);
    KEEP(fields, host_capacity);
    KEEP(fields, failures);
    for (size_t i = 0; i < failures; i++) {
        if (is_restoring(fields))
            PUSH(last_failures.failures, (struct census_failure){0});
        KEEP(fields, last_failures.failures.at[i]);
    }
}

static const struct record_type adapter_type = {RECORD_ADAPTER, describe_adapter},
                                census_type = {RECORD_CENSUS, describe_census};

const struct census *adapters_last_failures(void)
{
    return &last_failures;
}

bool adapter_is_default(const struct adapter *adapter)
{
    return adapter_is_host(adapter) == (settings.host_adapters || !had_gpus);
}

struct adapter *adapter_with(const struct identity *identity)
{
    EACH_ADAPTER (adapter)
        if (adapter->was_eligible && equal(adapter->exposure.identity.physical, identity->physical))
            return adapter;
    return NULL;
}

int adapter_find(const char *name, struct adapter **found, struct error *error)
{
    struct item *item = item_named(ITEM_ADAPTER, name);
    if (item && item->state != STATE_LOST) {
        *found = as_adapter(item);
        return 0;
    }
    uint64_t ordinal;
    if (!starts_with(name, "cuda") || !parse_u64(name + 4, &ordinal) || ordinal > UINT_MAX)
        return FAIL(error, ENODEV, "there is no adapter %s; gpus/list has them all", name);
    SCOPED(census_free) struct census present = {0};
    EACH_ADAPTER (adapter)
        if (!adapter->loss.code)
            PUSH(present.exposures, adapter->exposure);
    return cuda_fault_report(&(struct cuda_fault){.kind = CUDA_UNAVAILABLE,
                                                  .device = (unsigned)ordinal,
                                                  .discovered = present.exposures.at,
                                                  .discovered_count = present.exposures.count},
                             error);
}

static void show_state(struct adapter *adapter)
{
    struct item *item = &adapter->item;
    if (adapter->loss.code)
        item_set_state(item, STATE_LOST, adapter->loss.text);
    else if (adapter->exposure.ineligible[0])
        item_set_state(item, STATE_INELIGIBLE, adapter->exposure.ineligible);
    else if (adapter->wish == STATE_OFFLINE)
        item_set_state(item, STATE_OFFLINE, "it was taken offline");
    else if (adapter->fault.code)
        item_set_state(item, STATE_INELIGIBLE, adapter->fault.text);
    else
        item_set_state(item, adapter->wish,
                       adapter->wish == STATE_READY ? "" : "it takes no new jobs");
}

static bool is_present_and_wanted(const struct adapter *adapter)
{
    return !adapter->loss.code && !adapter->exposure.ineligible[0] &&
           adapter->wish != STATE_OFFLINE;
}

/* Brings everything that depends on the adapters into line with them. */
static void propagate(void)
{
    record_touch(&census_record);
    EACH_ADAPTER (adapter) {
        record_touch(&adapter->item.record);
        show_state(adapter);
    }
    workers_reconcile();
    gauges_reconcile();
    EACH_ADAPTER (adapter)
        if (adapter_is_live(adapter) && adapter_is_default(adapter)) {
            if (adapter->timing.trial_count)
                worker_warm(adapter);
            else
                adapter_probe(adapter);
        }
    routes_refresh();
}

static void probe_again(struct timer *timer)
{
    adapter_probe(CONTAINER(timer, struct adapter, next_probe));
}

static void schedule_probe(struct adapter *adapter)
{
    unsigned failed = adapter->failed_probes++;
    uint64_t pause = failed ? 250 * MILLISECOND << MIN(failed, 10) : 0;
    adapter->next_probe.expired = probe_again;
    timer_start(&adapter->next_probe, MIN(pause, LONGEST_PROBE_PAUSE));
}

void adapter_distrust(struct adapter *adapter, const char *reason)
{
    error_set(&adapter->fault, -EIO, "%s", reason);
    adapter->timing.trial_count = 0;
    if (!adapter->next_probe.deadline)
        schedule_probe(adapter);
    propagate();
}

static void probed(void *context, unsigned tag, struct message *answer,
                   const struct worker_failure *failure)
{
    (void)tag;
    struct adapter *adapter = context;
    adapter->probing = false;
    if (failure) {
        adapter_distrust(adapter, failure->fault.error.text);
    } else {
        adapter->timing = *(struct timing *)answer->data;
        adapter->failed_probes = 0;
        gauges_expire();
        error_clear(&adapter->fault);
        propagate();
    }
    adapters_check_settled();
}

void adapter_probe(struct adapter *adapter)
{
    if (adapter->probing || !is_present_and_wanted(adapter))
        return;
    timer_stop(&adapter->next_probe);
    adapter->probing = true;
    worker_ask(adapter, (struct letter){.type = WORKER_CALIBRATE}, probed, adapter, 0);
}

/* After this, nothing of the daemon's holds the device. */
static void let_go(struct adapter *adapter, const char *reason)
{
    show_state(adapter);
    routes_refresh();
    jobs_lose_adapter(adapter, reason);
    ledger_let_go(adapter);
    workers_forget(adapter);
    workers_stop(adapter, reason);
    timer_stop(&adapter->next_probe);
    adapter->probing = false;
    adapter->failed_probes = adapter->timing.trial_count = 0;
    error_clear(&adapter->fault);
}

static void mark_lost(struct adapter *adapter, const char *reason)
{
    error_set(&adapter->loss, -ENODEV, "%s", reason);
    AUTO_FREE char *sentence = format("%s was lost: %s", adapter->item.name, reason);
    let_go(adapter, sentence);
}

void adapter_lose(struct adapter *adapter, const char *reason)
{
    if (adapter->loss.code || !adapter->was_eligible)
        return;
    mark_lost(adapter, reason);
    propagate();
    adapters_check_settled();
}

int adapter_set_wish(struct adapter *adapter, enum state wish, struct error *error)
{
    if (!adapter->was_eligible)
        return FAIL(error, EINVAL, "%s runs no jobs: %s", adapter->item.name,
                    adapter->exposure.ineligible);
    if (wish == STATE_DRAINING && adapter->wish == STATE_OFFLINE)
        return FAIL(error, EINVAL, "%s is offline, so there is nothing to drain",
                    adapter->item.name);
    adapter->wish = wish;
    if (wish == STATE_OFFLINE) {
        AUTO_FREE char *sentence = format("%s was taken offline", adapter->item.name);
        let_go(adapter, sentence);
    } else if (adapter->fault.code) {
        adapter_probe(adapter);
    }
    propagate();
    adapters_check_settled();
    return 0;
}

static void add_host_rows(struct census *census)
{
    EACH (row, census->exposures)
        had_gpus |= equal(row->identity.api, "cuda") && !row->ineligible[0] && cuda_kernels_size;
    if (!had_census) {
        host_count = settings.host_adapters;
        if (!host_count && !had_gpus && !census_failure_of(census, "cuda"))
            host_count = 1;
        host_capacity = usable_memory() / 2 / MAX(host_count, 1) / MIB * MIB;
    }
    had_census = true;
    struct utsname system;
    uname(&system);
    for (uint32_t i = 0; i < host_count; i++) {
        struct exposure row = {.identity = {"host", .topology = "host", .name = "Host memory",
                                            .driver = "shardfs", .capacity = host_capacity},
                               .ordinal = i,
                               .compute_units = usable_cpus(),
                               .numa = -1};
        SET_TEXT(row.identity.physical, "host-%02u", i);
        SET_TEXT(row.identity.runtime, "linux %s", system.machine);
        PUSH(census->exposures, row);
    }
}

static bool is_same_exposure(const struct exposure *a, const struct exposure *b)
{
    if (!equal(a->identity.api, b->identity.api) ||
        !equal(a->identity.physical, b->identity.physical))
        return false;
    return a->identity.physical[0] ||
           (equal(a->pci, b->pci) && equal(a->identity.name, b->identity.name));
}

/* An adapter keeps its name while the mount lasts, even when CUDA's ordinals shift. */
static struct adapter *add_adapter(const struct exposure *row)
{
    char name[ADAPTER_ID_SIZE];
    if (equal(row->identity.api, "pci"))
        SET_TEXT(name, "pci-%s", row->pci);
    else
        SET_TEXT(name, "%s%u", row->identity.api, row->ordinal);
    for (unsigned number = 0; item_named(ITEM_ADAPTER, name); number++)
        SET_TEXT(name, "%s%u", row->identity.api, number);
    struct adapter *adapter = NEW(struct adapter, 1);
    adapter->wish = STATE_READY;
    adapter->exposure = *row;
    item_add(&adapter->item, ITEM_ADAPTER, name, &adapter_type);
    return adapter;
}

static void update(struct adapter *adapter, const struct exposure *row)
{
    const char *field = identity_difference(&adapter->exposure.identity, &row->identity);
    if (adapter->was_eligible && !adapter->loss.code &&
        (field || (row->ineligible[0] && !adapter->exposure.ineligible[0]))) {
        AUTO_FREE char *reason =
            field ? format("its %s changed", field) : format("%s", row->ineligible);
        mark_lost(adapter, reason);
    }
    error_clear(&adapter->loss);
    adapter->exposure = *row;
    SET_TEXT(adapter->exposure.id, "%s", adapter->item.name);
    adapter->was_eligible |= !row->ineligible[0];
}

static void drop(struct adapter *adapter)
{
    if (!adapter->was_eligible) {
        item_remove(&adapter->item);
        free(adapter);
    } else if (!adapter->loss.code) {
        mark_lost(adapter, "the census no longer finds it");
    }
}

/* A new process can fail to reach a GPU that is working well, as after the driver's libraries are
 * upgraded. That is no reason to drop what is resident; a probe decides instead. */
static void keep_working_gpus(struct census *census)
{
    if (!census_failure_of(census, "cuda"))
        return;
    EACH_ADAPTER (adapter) {
        bool listed = false;
        EACH (row, census->exposures)
            listed |= is_same_exposure(row, &adapter->exposure);
        if (!listed && !adapter_is_host(adapter) && adapter_is_live(adapter) &&
            worker_runs(adapter)) {
            PUSH(census->exposures, adapter->exposure);
            adapter_probe(adapter);
        }
    }
}

static void match_rows(const struct census *census)
{
    struct items *table = &items[ITEM_ADAPTER];
    size_t rows = census->exposures.count;
    AUTO_FREE struct adapter **matched = NEW(struct adapter *, rows);
    for (size_t at = table->list.count; at-- > 0;) {
        struct adapter *adapter = as_adapter(table->list.at[at]);
        size_t i = rows;
        while (i > 0 && (matched[i - 1] ||
                         !is_same_exposure(&census->exposures.at[i - 1], &adapter->exposure)))
            i--;
        if (i > 0)
            matched[i - 1] = adapter;
        else
            drop(adapter);
    }
    for (size_t i = 0; i < rows; i++) {
        if (!matched[i])
            matched[i] = add_adapter(&census->exposures.at[i]);
        update(matched[i], &census->exposures.at[i]);
    }
    /* Census order, with the lost ones last. */
    struct items ordered = {0};
    for (size_t i = 0; i < rows; i++)
        PUSH(ordered.list, &matched[i]->item);
    EACH_ADAPTER (adapter)
        if (adapter->loss.code)
            PUSH(ordered.list, &adapter->item);
    free(table->list.at);
    *table = ordered;
    for (uint32_t i = 0; i < table->list.count; i++)
        as_adapter(table->list.at[i])->position = i;
}

void adapters_apply(struct census *census, const struct census *pci)
{
    struct error error;
    keep_working_gpus(census);
    census_merge_pci(census, pci->exposures.at, pci->exposures.count);
    add_host_rows(census);
    if (census_deduplicate(census, &error) < 0) {
        census_fail(census, "census", "", "deduplicate", error.text);
        census->exposures.count = 0;
        EACH_ADAPTER (adapter)
            if (!adapter->loss.code)
                PUSH(census->exposures, adapter->exposure);
    }
    census_require_backend(census, cuda_kernels_size > 0);
    match_rows(census);
    last_failures.failures.count = 0;
    EACH (failure, census->failures)
        PUSH(last_failures.failures, *failure);
    propagate();
}

void adapters_check_settled(void)
{
    bool busy = rescan_is_busy() || gauges_are_starting();
    EACH_ADAPTER (adapter)
        busy |= adapter->probing;
    while (!busy && waiting.count) {
        struct completion *first = waiting.at[0];
        REMOVE_AT(waiting, 0);
        first->done(first, NULL);
    }
}

void adapters_when_settled(struct completion *completion)
{
    PUSH(waiting, completion);
    adapters_check_settled();
}

static int compare_positions(const void *a, const void *b)
{
    return COMPARE(as_adapter(*(struct item *const *)a)->position,
                   as_adapter(*(struct item *const *)b)->position);
}

void adapters_restore(void)
{
    record_restore_or_keep(&census_record, &census_type);
    while (records_remain(&adapter_type))
        record_restore(&NEW(struct adapter, 1)->item.record, &adapter_type);
    SORT(items[ITEM_ADAPTER].list, compare_positions);
}

void adapters_resume(void)
{
    if (!had_census)
        return;
    EACH_ADAPTER (adapter)
        if (adapter->fault.code)
            schedule_probe(adapter);
        else if (adapter_is_live(adapter) && adapter->resident)
            worker_warm(adapter);
    propagate();
}

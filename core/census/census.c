/* Turns the rows of each API into one census. */
#include "core/census/exposure.h"

void census_free(struct census *census)
{
    free(census->exposures.at);
    free(census->failures.at);
    *census = (struct census){0};
}

void census_fail(struct census *census, const char *api, const char *device, const char *operation,
                 const char *message)
{
    struct census_failure *failure = PUSH(census->failures, (struct census_failure){0});
    SET_TEXT(failure->api, "%s", api);
    SET_TEXT(failure->device, "%s", device);
    SET_TEXT(failure->operation, "%s", operation);
    SET_TEXT(failure->message, "%s", message);
}

const struct census_failure *census_failure_of(const struct census *census, const char *api)
{
    for (size_t i = census->failures.count; i-- > 0;)
        if (equal(census->failures.at[i].api, api))
            return &census->failures.at[i];
    return NULL;
}

bool exposure_set_pci(struct exposure *exposure, const char *address)
{
    static const char after[] = "::.";
    unsigned long part[4];
    for (size_t i = 0; i < COUNT(part); i++) {
        char *end;
        part[i] = strtoul(address, &end, 16);
        if (end == address || *end != after[i])
            return false;
        address = end + 1;
    }
    SET_TEXT(exposure->pci, "%04lx:%02lx:%02lx.%lx", part[0], part[1], part[2], part[3]);
    return true;
}

static void set_topology(struct exposure *exposure)
{
    if (exposure->numa >= 0)
        SET_TEXT(exposure->identity.topology, "pci:%s/numa:%d", exposure->pci, exposure->numa);
    else
        SET_TEXT(exposure->identity.topology, "pci:%s/numa:unknown", exposure->pci);
}

static void add_unexposed(struct census *census, const struct exposure *device)
{
    struct exposure *row = PUSH(census->exposures, *device);
    const struct census_failure *failure = census_failure_of(census, "cuda");
    if (!device->identity.driver[0])
        SET_TEXT(row->ineligible, "no API exposes this GPU; no driver is bound");
    else if (failure && device->identity.vendor_id == VENDOR_NVIDIA)
        SET_TEXT(row->ineligible, "driver %s is bound, but the GPU cannot be opened: %s",
                 device->identity.driver, failure->message);
    else
        SET_TEXT(row->ineligible, "no API exposes this GPU; driver %s is bound",
                 device->identity.driver);
}

void census_merge_pci(struct census *census, const struct exposure *pci, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        bool exposed = false;
        EACH (row, census->exposures) {
            if (!equal(row->pci, pci[i].pci))
                continue;
            exposed = true;
            row->numa = pci[i].numa;
            row->identity.vendor_id = pci[i].identity.vendor_id;
            row->identity.device_id = pci[i].identity.device_id;
        }
        if (!exposed)
            add_unexposed(census, &pci[i]);
    }
    EACH (row, census->exposures)
        if (row->pci[0])
            set_topology(row);
}

static void mark_unusable(struct exposure *row)
{
    const struct identity *identity = &row->identity;
    char known[sizeof(row->ineligible)];
    SET_TEXT(known, "%s%s", row->ineligible[0] ? "; " : "", row->ineligible);
    if (row->is_software)
        SET_TEXT(row->ineligible, "software adapter: it renders on the CPU%s", known);
    else if (row->is_display_only)
        SET_TEXT(row->ineligible, "display-only device%s", known);
    else if (!known[0] && (!identity->physical[0] || !identity->topology[0] || !identity->capacity))
        SET_TEXT(row->ineligible, "incomplete physical adapter identity: no %s is reported",
                 !identity->physical[0]   ? "UUID"
                 : !identity->topology[0] ? "topology"
                                          : "capacity");
}

/* Eligible rows first, by physical identity and with CUDA ahead; the others by API. */
static int compare_rows(const void *left, const void *right)
{
    const struct exposure *a = left, *b = right;
    int order = COMPARE(a->ineligible[0] != 0, b->ineligible[0] != 0);
    if (!order && !a->ineligible[0])
        order = strcmp(a->identity.physical, b->identity.physical);
    if (!order)
        order = COMPARE(equal(b->identity.api, "cuda"), equal(a->identity.api, "cuda"));
    if (!order)
        order = strcmp(a->identity.api, b->identity.api);
    return order ? order : COMPARE(a->ordinal, b->ordinal);
}

int census_deduplicate(struct census *census, struct error *error)
{
    if (census->exposures.count > MAX_EXPOSURES)
        return FAIL(error, E2BIG, "the census has %zu exposures, above the bounded limit of %d",
                    census->exposures.count, MAX_EXPOSURES);
    EACH (row, census->exposures)
        mark_unusable(row);
    SORT(census->exposures, compare_rows);

    const struct identity *winner = NULL;
    EACH (row, census->exposures) {
        if (row->ineligible[0])
            break;
        if (winner && equal(winner->physical, row->identity.physical))
            SET_TEXT(row->ineligible, "duplicate API exposure: %s is already exposed by %s",
                     winner->physical, winner->api);
        else
            winner = &row->identity;
    }
    SORT(census->exposures, compare_rows);
    return 0;
}

void census_require_backend(struct census *census, bool has_cuda_kernels)
{
    EACH (row, census->exposures) {
        const char *api = row->identity.api;
        if (row->ineligible[0] || equal(api, "host"))
            continue;
        if (!equal(api, "cuda"))
            SET_TEXT(row->ineligible, "%s has no job backend", api);
        else if (!has_cuda_kernels)
            SET_TEXT(row->ineligible,
                     "cuda has no job backend in this build; build again with nvcc on the PATH");
    }
    SORT(census->exposures, compare_rows);
}

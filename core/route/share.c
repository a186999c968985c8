#include "core/route/share.h"

#include <inttypes.h>

static int check_device_count(size_t count, struct error *error)
{
    if (count < 1 || count > MAX_DEVICES)
        return FAIL(error, EINVAL, "a route has 1 to %d adapters, not %zu", MAX_DEVICES, count);
    return 0;
}

int divide_budgets(const uint64_t *capacities, size_t count, uint64_t limit, uint64_t *budgets,
                   struct error *error)
{
    TRY(check_device_count(count, error));
    if (limit < count)
        return FAIL(error, EINVAL,
                    "a memory limit of %" PRIu64 " leaves %zu adapters without at least one "
                    "process byte each",
                    limit, count);
    uint128 room = 0;
    for (size_t i = 0; i < count; i++) {
        if (!capacities[i])
            return FAIL(error, EINVAL, "device %zu has no capacity", i);
        room += capacities[i] - 1;
    }
    uint64_t shared = (uint64_t)MIN((uint128)(limit - count), room), left = shared;
    for (size_t i = 0; i < count; i++) {
        uint64_t part = room ? (uint64_t)((uint128)shared * (capacities[i] - 1) / room) : 0;
        budgets[i] = 1 + part;
        left -= part;
    }
    for (size_t i = 0; i < count && left; i++)
        if (budgets[i] < capacities[i]) {
            budgets[i]++;
            left--;
        }
    return 0;
}

uint64_t timing_rate(const struct timing *timing)
{
    uint64_t best = UINT64_MAX;
    for (uint32_t i = 0; i < timing->trial_count; i++)
        best = MIN(best, MAX(timing->trials_ns[i], 1));
    uint128 rate = (uint128)timing->sample_bytes * 1000000000 / best;
    return (uint64_t)MAX(1, MIN(rate, UINT64_MAX));
}

static uint32_t common_divisor(uint32_t a, uint32_t b)
{
    while (b) {
        uint32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* The fastest rate that `rate` reaches in steps of at most 10%. */
static uint64_t class_leader(const uint64_t *rates, size_t count, uint64_t rate)
{
    for (bool moved = true; moved;) {
        moved = false;
        for (size_t i = 0; i < count; i++)
            if (rates[i] > rate && rates[i] - rate <= rates[i] / 10) {
                rate = rates[i];
                moved = true;
            }
    }
    return rate;
}

void weigh(const uint64_t *rates, size_t count, uint32_t *weights)
{
    uint64_t fastest = 1;
    for (size_t i = 0; i < count; i++)
        fastest = MAX(fastest, rates[i]);
    uint32_t divisor = 0;
    for (size_t i = 0; i < count; i++) {
        uint128 percent = (uint128)class_leader(rates, count, rates[i]) * 100 / fastest;
        weights[i] = (uint32_t)MAX(percent, 1);
        divisor = common_divisor(divisor, weights[i]);
    }
    for (size_t i = 0; i < count && divisor; i++)
        weights[i] /= divisor;
}

int partition(const uint32_t *weights, size_t devices, const struct work_item *items, size_t count,
              struct work_range *ranges, struct error *error)
{
    TRY(check_device_count(devices, error));
    if (count > MAX_SHARDS)
        return FAIL(error, E2BIG, "%zu shards are above the bounded limit of %d", count,
                    MAX_SHARDS);
    /* At most 2^84 of cost times 2^36 of weight, doubled: 128 bits hold it. */
    uint128 total_cost = 0, total_weight = 0;
    for (size_t device = 0; device < devices; device++) {
        if (weights[device] < 1 || weights[device] > MAX_WEIGHT)
            return FAIL(error, EINVAL, "device %zu's weight is not from 1 to 10^9", device);
        total_weight += weights[device];
    }
    for (size_t i = 0; i < count; i++)
        total_cost += MAX(items[i].bytes, 1);

    uint128 cost_before = 0, weight_through = 0;
    for (size_t device = 0, next = 0; device < devices; device++) {
        size_t first = next;
        weight_through += weights[device];
        for (; next < count; next++) {
            uint64_t cost = MAX(items[next].bytes, 1);
            if ((2 * cost_before + cost) * total_weight >= 2 * total_cost * weight_through)
                break;
            cost_before += cost;
        }
        ranges[device] = (struct work_range){count ? items + first : items, next - first};
    }
    return 0;
}

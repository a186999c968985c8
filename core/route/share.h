/* How a route shares memory and work among its devices. Pure, and integers only. */
#pragma once

#include "core/base/error.h"

enum { MAX_DEVICES = 64, MAX_TRIALS = 64, MAX_SHARDS = 1 << 20, MAX_WEIGHT = 1000000000 };

struct timing {
    uint64_t sample_bytes;
    uint32_t trial_count;
    uint64_t trials_ns[MAX_TRIALS];
};

/* Divides min(limit, total capacity) in proportion to capacity, with at least a byte each. */
int divide_budgets(const uint64_t *capacities, size_t count, uint64_t limit, uint64_t *budgets,
                   struct error *error);

/* Bytes a second in the best trial. */
uint64_t timing_rate(const struct timing *timing);
/* Weights in lowest terms. Rates within 10% of one another get the same. */
void weigh(const uint64_t *rates, size_t count, uint32_t *weights);

struct work_item {
    uint64_t index, bytes;
};

/* One device's part: a view into the caller's array. */
struct work_range {
    const struct work_item *items;
    size_t count;
};

/* Gives each device one contiguous range, by weight. Allocates nothing. */
int partition(const uint32_t *weights, size_t devices, const struct work_item *items, size_t count,
              struct work_range *ranges, struct error *error);

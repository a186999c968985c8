/* The monitor: a helper that holds NVML open, reads live values on request and reports faults. */
#pragma once

#include "core/base/util.h"

/* The helper first receives the UUIDs to watch, separated by commas. It answers every later
 * message with MONITOR_READINGS, and sends MONITOR_FAULT unasked. */
enum { MONITOR_READINGS, MONITOR_FAULT };

enum gauge { MEMORY_USED, UTILIZATION, TEMPERATURE, POWER, LINK, GAUGE_COUNT };

struct readings {
    char uuid[64];
    char values[GAUGE_COUNT][32]; /* "" where unknown */
};

struct gpu_fault {
    char uuid[64];
    char reason[96];
};

int monitor_main(void);

/* False for the Xids that an application causes, which leave the GPU healthy. */
bool xid_is_device_fault(uint64_t xid);

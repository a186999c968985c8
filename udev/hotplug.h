/* Listens to the kernel's own uevents, so it works with or without udevd. Event loop only. */
#pragma once

#include "core/base/error.h"

struct hotplug_handlers {
    /* A GPU has left the bus, or its driver has left it. */
    void (*removed)(const char *pci, const char *reason);
    /* Something else has happened that may change the census, or events were lost. */
    void (*changed)(void);
};

/* `subsystems` names any more whose events count as a change, separated by commas; or is NULL. */
int hotplug_start(const struct hotplug_handlers *handlers, const char *subsystems,
                  struct error *error);

/* Keeps one server running: starts the next when one dies, and the installed program when one asks
 * for it. Holds their deposits meanwhile. Keeper only. */
#pragma once

#include "core/base/error.h"
#include "core/service/settings.h"

struct succession_handlers {
    void (*ready)(const char *warning); /* once, when the mount first serves; "" if all is well */
    void (*over)(const struct error *error); /* NULL if the kernel ended the connection */
};

int succession_start(const struct settings *chosen, int fuse,
                     const struct succession_handlers *handlers, struct error *error);
/* Collects the dead, since orphans come to the keeper. */
void succession_reap(void);
void succession_stop(void);

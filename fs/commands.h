/* The commands that `ctl` files take. A NULL item means the mount's own. */
#pragma once

#include "core/service/jobs.h"

void commands_list(const struct item *item, struct buffer *out);

/* Runs the lines of one write in order, up to the first that fails, and records the result in the
 * item's `error`. It completes at once or later. */
void commands_run(struct item *item, const char *text, size_t size, struct writer writer,
                  struct completion *completion);

/* What a client is given of a resident rank. */
#pragma once

#include "client/protocol.h"
#include "core/service/result.h"

/* Makes the tables that take milliseconds, so that the first client need not wait for them. */
void handout_anticipate(struct result *result);
/* Fills in the reply and its descriptors, which stay the result's. `number` is a place in the plan.
 */
int handout_prepare(struct result *result, size_t number, struct attach_reply *reply, int fds[2],
                    struct error *error);

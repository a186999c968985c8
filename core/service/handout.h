/* What a client is given of a resident rank. */
#pragma once

#include "client/protocol.h"
#include "core/service/result.h"

/* Fills in the reply and its descriptors, which stay the result's. `number` is a place in the plan.
 */
int handout_prepare(struct result *result, size_t number, struct attach_reply *reply, int fds[2],
                    struct error *error);

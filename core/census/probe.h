/* The probe: a short-lived helper that asks every API for its devices. Each API runs in a process
 * of its own, with a deadline, so that one broken driver hides nothing else. */
#pragma once

#include "core/base/message.h"
#include "core/census/exposure.h"

/* The helper receives one message, whose id is the number of NVIDIA devices on the PCI bus.
 * It answers with a message for each row, and then PROBE_END. */
enum { PROBE_EXPOSURE, PROBE_FAILURE, PROBE_END };

int probe_main(void);

/* Adds one of the helper's messages to `census`. True if it was the last. */
bool probe_collect(struct census *census, const struct message *message);

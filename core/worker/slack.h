/* Whether a worker's lanes have time to spare, as they do when the bus sets the rate and the CPUs
 * do not. Any thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Of the last `spent` nanoseconds, a lane `waited` so many for its device. */
void slack_note(uint64_t spent, uint64_t waited);
bool lanes_have_slack(void);

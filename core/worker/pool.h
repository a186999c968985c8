/* A worker's bounded pool of lanes. A lane is what one thread needs to stream: a queue, its pinned
 * staging and a ring. Any thread. */
#pragma once

#include "core/backend/backend.h"
#include "core/worker/reader.h"

enum { MAX_LANES = 48, GPU_LANES = 12 /* for one load; more would only crowd the bus */ };

struct lane {
    struct queue *queue;
    struct reader reader;
};

/* Makes the lanes that a first job will want, so that it runs as fast as later ones. */
int pool_start(struct runtime *runtime, struct error *error);

/* Takes from 1 to `wanted` lanes and returns how many. It waits if all are out. Nobody gets more
 * than half of what is left, so a job that hangs on its files cannot starve the others. */
int pool_take(size_t wanted, struct lane **lanes, struct error *error);
/* NULL gives back the place of a lane that could not be made. */
void pool_give(struct lane *lane);

/* A worker's bounded pool of lanes. A lane is what one thread needs to stream: a queue, its pinned
 * staging and a ring. Any thread. */
#pragma once

#include "core/backend/backend.h"
#include "core/worker/reader.h"

/* Streams share a lane for each CPU, up to MOST_BUSY_LANES. The rest are for when those hang. */
enum { MAX_LANES = 48, MOST_BUSY_LANES = 24 };

struct lane {
    struct queue *queue;
    struct reader reader;
};

/* Makes the lanes that a first job will want, so that it runs as fast as later ones. */
int pool_start(struct runtime *runtime, struct error *error);

/* Where the lanes leave a CPU free, keeps the calling thread and the lanes that it starts off it.
 * If the free one kept changing, the server and its clients would often wake behind a lane. */
void pool_leave_spare_cpu(void);

/* Gives a lane, or NULL if the caller should ask again. One that has `waited` for a while gets a
 * new lane, and after a second, if it `needs` one, even above MAX_LANES. */
int pool_try(uint64_t waited, bool needs, struct lane **lane, struct error *error);
/* For a short task: waits for a lane. */
int pool_take(struct lane **lane, struct error *error);
void pool_give(struct lane *lane);

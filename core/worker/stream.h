/* A stream is one worker's part of one job: several lanes, each on its own thread, that read
 * pieces, stage them, and have the backend hash and place them. */
#pragma once

#include "core/worker/pool.h"
#include "core/worker/supply.h"

struct stream {
    struct runtime *runtime;
    struct plan plan;
    struct mapping board;
    struct supply supply;
    uint32_t rank_count;
    uint64_t targets[MAX_RANKS];

    /* Lanes hold this for reading while they submit. Once `stopped` is set and it has been taken
     * for writing, no lane touches a target again, even one that hangs on its file. */
    pthread_rwlock_t submitting;
    atomic_bool stopped;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    size_t lanes_running, references;
    struct fault fault;
};

/* Takes the three descriptors. The caller then fills in the targets. */
int stream_open(struct stream **stream, struct runtime *runtime, uint32_t device, int plan,
                int board, int feed, struct error *error);
/* Returns when all is read, or soon after a fault or stream_stop(). The targets are then free. */
void stream_run(struct stream *stream, struct fault *fault);
/* Any thread. `fault` is NULL for a cancel. */
void stream_stop(struct stream *stream, const struct fault *fault);
void stream_release(struct stream *stream);

/* One lane's whole work, on the calling thread. */
void lane_run(struct stream *stream, struct lane *lane);

#include "core/worker/stream.h"

#include <sys/socket.h>

#include "core/base/system.h"

struct assignment {
    struct stream *stream;
    struct lane *lane;
};

int stream_open(struct stream **opened, struct runtime *runtime, uint32_t device, int plan,
                int board, int feed, struct error *error)
{
    struct stream *stream = NEW(struct stream, 1);
    *stream = (struct stream){.runtime = runtime,
                              .submitting = PTHREAD_RWLOCK_INITIALIZER,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER,
                              .references = 1};
    int mapped = mapping_open(&stream->board, board, true);
    int result = plan_open(&stream->plan, plan, error);
    if (mapped < 0)
        result = FAIL(error, -mapped, "cannot map the job's board: %s", strerror(-mapped));
    supply_init(&stream->supply, &stream->plan, stream->board.data, feed, device,
                runtime->backend->piece_bytes);
    if (result < 0)
        stream_release(stream);
    else
        *opened = stream;
    return result;
}

void stream_release(struct stream *stream)
{
    pthread_mutex_lock(&stream->lock);
    bool last = --stream->references == 0;
    pthread_mutex_unlock(&stream->lock);
    if (!last)
        return;
    supply_abandon(&stream->supply.shared);
    close_fd(&stream->supply.feed);
    mapping_close(&stream->board);
    plan_free(&stream->plan);
    free(stream);
}

void stream_stop(struct stream *stream, const struct fault *fault)
{
    pthread_mutex_lock(&stream->lock);
    if (fault && !stream->fault.error.code)
        stream->fault = *fault;
    stream->stopped = true;
    shutdown(stream->supply.feed, SHUT_RDWR);
    pthread_cond_signal(&stream->changed);
    pthread_mutex_unlock(&stream->lock);
}

static void leave(struct assignment assignment)
{
    struct stream *stream = assignment.stream;
    pool_give(assignment.lane);
    pthread_mutex_lock(&stream->lock);
    stream->lanes_running--;
    pthread_cond_signal(&stream->changed);
    pthread_mutex_unlock(&stream->lock);
    stream_release(stream);
}

static void *run_assignment(void *argument)
{
    AUTO_FREE struct assignment *assignment = argument;
    lane_run(assignment->stream, assignment->lane);
    leave(*assignment);
    return NULL;
}

static void start_lanes(struct stream *stream)
{
    struct lane *lanes[MAX_LANES];
    struct fault fault = {0};
    /* Small pieces only help bytes that are copied, and the cap on a GPU's lanes only those that
     * all cross its bus. */
    if (!stream->rank_count)
        stream->supply.piece = PIECE_BYTES;
    size_t wanted =
        MIN(supply_width(&stream->supply),
            stream->rank_count && !stream->runtime->backend->is_host ? GPU_LANES : MAX_LANES);
    int count = pool_take(wanted, lanes, &fault.error);
    if (count < 0) {
        fault.phase = count == -ENOMEM ? PHASE_NONE : PHASE_SUBMIT;
        stream_stop(stream, &fault);
        return;
    }
    pthread_mutex_lock(&stream->lock);
    stream->lanes_running = (size_t)count;
    stream->references += (size_t)count;
    pthread_mutex_unlock(&stream->lock);
    for (int i = 0; i < count; i++) {
        struct assignment assignment = {stream, lanes[i]};
        void *argument = duplicate(&assignment, sizeof(assignment));
        if (start_detached_thread(run_assignment, argument, &fault.error) < 0) {
            free(argument);
            stream_stop(stream, &fault);
            leave(assignment);
        }
    }
}

void stream_run(struct stream *stream, struct fault *fault)
{
    start_lanes(stream);
    pthread_mutex_lock(&stream->lock);
    while (stream->lanes_running && !stream->stopped)
        pthread_cond_wait(&stream->changed, &stream->lock);
    *fault = stream->fault;
    pthread_mutex_unlock(&stream->lock);
    if (!stream->stopped)
        return;

    pthread_rwlock_wrlock(&stream->submitting);
    pthread_rwlock_unlock(&stream->submitting);
    struct error error;
    if (stream->runtime->backend->synchronize(stream->runtime, &error) < 0 && !fault->phase)
        *fault = (struct fault){PHASE_CANCELLATION, error};
    if (!fault->error.code)
        error_set(&fault->error, -ECANCELED, "cancelled");
}

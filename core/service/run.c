#include "core/service/run.h"

#include <inttypes.h>
#include <sys/socket.h>

#include "core/base/text.h"
#include "core/service/door.h"
#include "core/service/placement.h"
#include "core/service/settings.h"
#include "core/service/verdict.h"

#define CANCEL_DEADLINE (5 * SECOND)

enum stage { OPENING, RESERVING, STREAMING, FREEZING, CANCELLING };

struct run {
    struct job *job;
    struct result *result;
    struct placement placement;
    struct verdict verdict;
    struct child *opener;
    enum stage stage;
    size_t pending; /* answers from workers */
    bool wants_companions, wants_door;
    uint64_t started, streamed_from;
    struct timer cancel_deadline;
    VECTOR(struct completion *) cancellers;
};

void run_free(struct run **reference)
{
    AUTO_FREE struct run *run = TAKE(*reference);
    if (!run)
        return;
    workers_forget(run);
    child_stop(&run->opener);
    timer_stop(&run->cancel_deadline);
    if (result_board(run->result))
        job_totals.bytes_read += result_board(run->result)->bytes_read;
    result_release(&run->result);
    verdict_free(&run->verdict);
    EACH (completion, run->cancellers)
        (*completion)->done(*completion, NULL);
    free(run->cancellers.at);
}

/* These two free the run. */
static void fail(struct run *run, const struct error *error)
{
    job_fail(run->job, error->text, &run->verdict.failures);
}

static void publish_if_ready(struct run *run)
{
    if (run->stage != FREEZING || run->pending || run->wants_companions || run->wants_door)
        return;
    run->result->seconds = (double)(now_ns() - run->started) / 1e9;
    job_succeed(run->job, result_hold(run->result));
}

/* Names what the job was asked to load, for a cause that is no one file's. */
static void fail_whole(struct run *run, const struct error *cause)
{
    const struct plan *plan = &run->result->plan;
    struct error error;
    error_set(&error, cause->code, "%s%s %s", plan_text(plan, plan->shards.at[0].path),
              plan->shards.count > 1 ? ", with the other files," : "", cause->text);
    fail(run, &error);
}

static void fail_device(struct run *run, size_t device, const struct fault *fault)
{
    struct error error;
    device_failure(run->placement.positions[device], fault, &error);
    fail(run, &error);
}

void freeze_rank(const struct result *result, unsigned rank, worker_callback *callback,
                 void *context)
{
    const struct residence *residence = result->ranks[rank].residence;
    struct memory_request request = {residence->id, residence->size,
                                     result->plan.ranks.at[rank].span};
    worker_ask(residence->adapter,
               (struct letter){WORKER_FREEZE, 0, &request, sizeof(request), &residence->fd, 1},
               callback, context, rank);
}

static void on_frozen(void *context, unsigned rank, struct message *answer,
                      const struct worker_failure *failure)
{
    struct run *run = context;
    if (failure) {
        fail_device(run, run->result->plan.ranks.at[rank].device, &failure->fault);
        return;
    }
    struct resident_rank *resident = &run->result->ranks[rank];
    resident->has_digest = answer->header.size == sizeof(struct digest);
    if (resident->has_digest)
        resident->digest = *(struct digest *)answer->data;
    run->pending--;
    publish_if_ready(run);
}

static void stream(struct run *run);

static void after_streams(struct run *run)
{
    struct result *result = run->result;
    struct error error;
    if (run->stage == CANCELLING) {
        job_fail(run->job, "cancelled", NULL);
        return;
    }
    int retired = board_retire(result_board(result), result->plan.shards.count, &error);
    if (retired == 0 && verdict_wants_reread(&run->verdict, result)) {
        stream(run);
    } else if (retired < 0 || verdict_conclude(&run->verdict, result, &error) < 0) {
        fail(run, &error);
    } else {
        run->stage = FREEZING;
        run->pending = result->plan.ranks.count;
        for (unsigned rank = 0; rank < result->plan.ranks.count; rank++)
            freeze_rank(result, rank, on_frozen, run);
        publish_if_ready(run);
    }
}

static void on_streamed(void *context, unsigned device, struct message *answer,
                        const struct worker_failure *failure)
{
    (void)answer;
    struct run *run = context;
    if (failure && (run->stage != CANCELLING || failure->fault.phase != PHASE_NONE))
        fail_device(run, device, &failure->fault);
    else if (--run->pending == 0)
        after_streams(run);
}

/* The request lists only the ranks that the device's shards go to. */
static size_t list_targets(const struct result *result, struct stream_request *request, int *fds)
{
    const struct plan *plan = &result->plan;
    size_t count = 0;
    request->rank_count = (uint32_t)plan->ranks.count;
    bool written[MAX_RANKS] = {false};
    EACH (move, plan->moves)
        written[move->rank] |= plan->shards.at[move->shard].device == request->device;
    for (size_t rank = 0; rank < plan->ranks.count; rank++) {
        const struct residence *residence = result->ranks[rank].residence;
        if (written[rank]) {
            request->ranks[rank] = (struct memory_request){residence->id, residence->size};
            fds[count++] = residence->fd;
        }
    }
    return count;
}

static int stream_on(struct run *run, uint32_t device, struct error *error)
{
    const struct result *result = run->result;
    int feed[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, feed) < 0)
        return FAIL(error, errno, "cannot make the job's feed: %s", strerror(errno));
    AUTO_CLOSE int opener_end = feed[0], worker_end = feed[1];
    child_send(run->opener, &(struct letter){OPENER_FEED, .fds = &opener_end, .fd_count = 1});

    struct stream_request request = {.device = device};
    int fds[STREAM_FIRST_RANK + MAX_RANKS] = {[STREAM_PLAN] = result->plan.mapping.fd,
                                              [STREAM_BOARD] = result->board.fd,
                                              [STREAM_FEED] = worker_end};
    size_t targets =
        run->verdict.rereads.count ? 0 : list_targets(result, &request, fds + STREAM_FIRST_RANK);
    worker_ask(result->adapters[device],
               (struct letter){WORKER_STREAM, 0, &request, sizeof(request), fds,
                               STREAM_FIRST_RANK + targets},
               on_streamed, run, device);
    run->pending++;
    return 0;
}

static void stream(struct run *run)
{
    const struct result *result = run->result;
    bool has_work[MAX_DEVICES] = {false};
    for (size_t i = 0; i < result->plan.shards.count; i++)
        has_work[result->plan.shards.at[i].device] |=
            result_board(result)->outcomes[i].state == OUTCOME_WANTED;
    if (run->stage != STREAMING)
        run->streamed_from = now_ns();
    run->stage = STREAMING;
    for (uint32_t device = 0; device < result->device_count; device++) {
        struct error error;
        if (has_work[device] && stream_on(run, device, &error) < 0) {
            fail(run, &error);
            return;
        }
    }
    if (!run->pending)
        after_streams(run);
}

static void on_allocated(void *context, unsigned rank, struct message *answer,
                         const struct worker_failure *failure)
{
    struct run *run = context;
    struct residence *residence = run->result->ranks[rank].residence;
    struct error error;
    if (failure && failure->fault.error.code == -ENOMEM) {
        ledger_device_full(residence->adapter, residence->size, failure->free_bytes, residence->job,
                           &error);
        fail_whole(run, &error);
    } else if (failure) {
        fail_device(run, run->result->plan.ranks.at[rank].device, &failure->fault);
    } else if ((residence->fd = take_fd(&answer->fds[0])) < 0) {
        job_fail(run->job, "the daemon is out of descriptors", NULL);
    } else if (--run->pending == 0) {
        stream(run);
    }
}

static int accept_plan(struct run *run, int fd, struct error *error)
{
    struct result *result = run->result;
    TRY(plan_open(&result->plan, fd, error));
    /* A digest goes on past a bad file. A load would read gigabytes for nothing. */
    if (result->op != OP_DIGEST)
        TRY(verdict_conclude(&run->verdict, result, error));
    EACH (shard, result->plan.shards)
        if (__builtin_add_overflow(result->bytes, shard->file.size, &result->bytes) ||
            result->bytes > INT64_MAX)
            return FAIL(error, EOVERFLOW, "the total bytes of the job's files overflow");
    int board = memory_file("shardfs-board", board_size(result->plan.shards.count));
    int mapped = board < 0 ? board : mapping_open(&result->board, board, true);
    if (mapped < 0)
        return FAIL(error, -mapped, "cannot make the job's board: %s", strerror(-mapped));
    verdict_prepare(result);
    return 0;
}

static void on_plan(struct run *run, int fd)
{
    struct result *result = run->result;
    struct error error;
    if (accept_plan(run, fd, &error) < 0) {
        fail(run, &error);
        return;
    }
    if (placement_reserve(&run->placement, result, run->job->item.name, &error) < 0) {
        fail_whole(run, &error);
        return;
    }
    run->stage = RESERVING;
    run->pending = result->plan.ranks.count;
    for (unsigned rank = 0; rank < result->plan.ranks.count; rank++) {
        const struct residence *residence = result->ranks[rank].residence;
        struct memory_request request = {residence->id, residence->size};
        worker_ask(residence->adapter,
                   (struct letter){WORKER_ALLOCATE, 0, &request, sizeof(request)}, on_allocated,
                   run, rank);
    }
    if (!run->pending)
        stream(run);
}

static void on_opener(void *owner, struct message *message)
{
    struct run *run = owner;
    if (!message) {
        job_fail(run->job, "the process that opens the job's files died; run the job again", NULL);
    } else if (message->header.type == OPENER_ERROR) {
        fail(run, message->data);
    } else if (message->header.type == OPENER_PLAN) {
        on_plan(run, take_fd(&message->fds[0]));
    } else if (mapping_open(&run->result->companions, take_fd(&message->fds[0]), false) < 0) {
        job_fail(run->job, "the daemon cannot map the checkpoint's config files", NULL);
    } else {
        run->wants_companions = false;
        publish_if_ready(run);
    }
}

void run_door_opened(struct run *run, const struct error *error)
{
    run->wants_door = false;
    if (error)
        fail(run, error);
    else
        publish_if_ready(run);
}

int run_start(struct job *job, const struct manifest *manifest, const struct buffer *text,
              struct opener_request *request, int root, struct error *error)
{
    SCOPED(run_free) struct run *run = NEW(struct run, 1);
    *run = (struct run){job, result_hold(NEW(struct result, 1)), .started = now_ns()};
    run->result->op = manifest->op;
    run->result->hash = manifest->hash;
    TRY(placement_choose(manifest, &run->placement, run->result, error));
    TRY(child_start(&run->opener, "opener", NULL, on_opener, run, error));

    request->own_mount = settings.device;
    request->devices = run->placement.devices;
    AUTO_BUFFER message = {0};
    buffer_add(&message, request, sizeof(*request));
    buffer_add(&message, text->data, text->size);
    child_send(run->opener,
               &(struct letter){OPENER_REQUEST, 0, message.data, message.size, &root, 1});

    if (manifest->op == OP_LOAD) {
        int opened = door_open(job, error);
        TRY(opened);
        run->wants_door = opened == PENDING;
        run->wants_companions = true;
    }
    job->run = TAKE(run);
    return 0;
}

static void give_up_waiting(struct timer *timer)
{
    job_fail(CONTAINER(timer, struct run, cancel_deadline)->job, "cancelled", NULL);
}

int run_cancel(struct run *run, struct completion *completion)
{
    if (run->stage != STREAMING && run->stage != CANCELLING) {
        job_fail(run->job, "cancelled", NULL);
        return 0;
    }
    if (run->stage == STREAMING) {
        run->stage = CANCELLING;
        run->cancel_deadline.expired = give_up_waiting;
        timer_start(&run->cancel_deadline, CANCEL_DEADLINE);
        workers_cancel(run);
    }
    PUSH(run->cancellers, completion);
    return PENDING;
}

/* Until there is a plan, the job may come to use any of its adapters. */
static bool uses(const struct run *run, uint32_t device)
{
    EACH (shard, run->result->plan.shards)
        if (shard->device == device)
            return true;
    return run->stage == OPENING || result_is_on(run->result, run->result->adapters[device]);
}

void run_lose_adapter(struct run *run, const struct adapter *adapter, const char *reason)
{
    for (uint32_t device = 0; device < run->result->device_count; device++)
        if (run->result->adapters[device] == adapter && uses(run, device)) {
            struct fault fault = {run->stage < STREAMING     ? PHASE_SUBMIT
                                  : run->stage == CANCELLING ? PHASE_CANCELLATION
                                                             : PHASE_RETIRE};
            error_set(&fault.error, -ENODEV, "%s", reason);
            fail_device(run, device, &fault);
            return;
        }
}

void run_show_progress(const struct run *run, struct buffer *out)
{
    const struct result *result = run->result;
    uint64_t total = result->bytes,
             read = result_board(result) ? result_board(result)->bytes_read : 0;
    EACH (reread, run->verdict.rereads)
        total += result->plan.shards.at[reread->shard].file.size;
    double rate = read ? (double)read / ((double)(now_ns() - run->streamed_from) / 1e9) : 0;
    buffer_printf(out, "%" PRIu64 "/%" PRIu64 " bytes %.1f%% %.2f GB/s ", read, total,
                  total ? 100.0 * (double)read / (double)total : 0.0, rate / 1e9);
    if (read)
        buffer_printf(out, "%.1f s left\n", (double)(total - read) / rate);
    else
        buffer_puts(out, "? s left\n");
}

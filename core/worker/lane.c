/* One lane of a stream. Each slot goes round: claim and read, submit to the backend, retire. */
#include <sched.h>

#include "core/base/system.h"
#include "core/worker/in_place.h"
#include "core/worker/slack.h"
#include "core/worker/slot.h"

/* Two slots with the device keep it busy, and more would push one another out of the CPU's cache.
 * But a GPU that is silent for long is serving another process, and is to come back to full queues.
 */
enum { DEVICE_DEPTH = 2 };
#define LONG_SILENCE (7 * MILLISECOND / 10)

/* When nothing is to stay resident, the processor hashes cached pieces itself: always for a host
 * adapter, and for a GPU when its bus is full. */
static bool take_shortcut(struct work *work, const struct claim *claim, bool saturated)
{
    const struct extent *piece = &claim->extents[0];
    if (work->stream->rank_count || !(saturated || work->backend->is_host) ||
        !can_hash_in_place(piece))
        return false;
    stream_count_read(work->stream, piece->window.length);
    hash_in_place(piece);
    return true;
}

/* A retired slot is the next to be used, while it is still in the CPU's cache. */
static void retire_first(struct work *work, struct slot **order, size_t claimed)
{
    struct slot *slot = order[0];
    const struct extent *next = order[claimed > 1]->claim.extents;
    struct position reached = {(uint64_t)(next->open->shard - work->stream->plan.shards.at),
                               next->window.offset};
    slot_retire(work, slot);
    work->shift->reached = position_key(reached);
    for (size_t at = 1; at < claimed; at++)
        order[at - 1] = order[at];
    order[claimed - 1] = slot;
}

static bool claim_more(struct work *work, struct claim *claim)
{
    struct stream *stream = work->stream;
    if (stream->stopped || (!work->owned && stream_dismisses(stream)))
        return false;
    bool claimed = supply_claim(&stream->supply, &work->owned, claim);
    if (!claimed)
        stream->exhausted = true;
    return claimed;
}

/* A lane that sleeps leaves its CPU to the server and its clients, but is slow to come back. */
static void wait_a_moment(struct work *work)
{
    uint64_t start = now_ns();
    if (lanes_have_slack())
        usleep(20);
    else
        sched_yield();
    work->waited += now_ns() - start;
}

/* Of the slots in `order`, the first `submitted` are with the backend, and the rest up to `claimed`
 * are being read. */
static void circulate(struct work *work)
{
    struct stream *stream = work->stream;
    struct slot *order[SLOTS];
    for (unsigned i = 0; i < SLOTS; i++) {
        order[i] = &work->slots[i];
        order[i]->number = i;
    }
    size_t submitted = 0, claimed = 0;
    uint64_t retired_at = now_ns();
    for (bool more = true; more || claimed;) {
        reader_collect(&work->lane->reader, false);
        bool saturated = submitted >= DEVICE_DEPTH;
        if (submitted &&
            (!slot_is_with_device(work, order[0]) || submitted == (more ? SLOTS : claimed))) {
            retire_first(work, order, claimed--);
            submitted--;
            uint64_t spent = now_ns() - retired_at;
            slack_note(spent, work->waited);
            retired_at += spent;
            work->waited = 0;
        } else if (saturated && (stream->rank_count || submitted < claimed) &&
                   now_ns() - retired_at < LONG_SILENCE) {
            wait_a_moment(work);
        } else if (submitted < claimed && !order[submitted]->reads_pending) {
            slot_submit(work, order[submitted++]);
        } else if (more && claimed < SLOTS) {
            more = claim_more(work, &order[claimed]->claim);
            if (!more || take_shortcut(work, &order[claimed]->claim, saturated))
                continue;
            if (submitted == claimed && slot_relay(work, order[claimed]))
                submitted++;
            else
                slot_start_reads(work, order[claimed]);
            claimed++;
        } else {
            reader_collect(&work->lane->reader, true);
        }
    }
}

void lane_run(struct shift *shift)
{
    struct stream *stream = shift->stream;
    AUTO_FREE struct work *work = NEW(struct work, 1);
    work->stream = stream;
    work->shift = shift;
    work->lane = shift->lane;
    work->backend = stream->runtime->backend;
    work->fault.phase = PHASE_SUBMIT;
    if (work->backend->enter(stream->runtime, &work->fault.error) < 0)
        stream_stop(stream, &work->fault);
    circulate(work);
    supply_abandon(&work->owned);
}

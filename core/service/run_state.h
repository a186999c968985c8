/* The inside of a run, for the files that carry out its stages. */
#pragma once

#include "core/service/placement.h"
#include "core/service/run.h"
#include "core/service/verdict.h"

enum stage { PLANNING, RESERVING, STREAMING, EXCHANGING, COMPUTING, FREEZING, CANCELLING };

struct operand {
    char job[MAX_NAME_LENGTH + 1];
    struct result *result;
};

struct run {
    struct job *job;
    struct result *result;
    struct placement placement;
    struct verdict verdict;
    struct child *opener, *crew;
    VECTOR(struct operand) operands;
    struct mapping script; /* of a compute job, or a load with lora= */
    bool crew_computes;
    enum stage stage;
    size_t pending; /* answers from workers */
    bool wants_companions, wants_door;
    uint64_t started, streamed_from;
    struct timer cancel_deadline;
    VECTOR(struct completion *) cancellers;

    /* Adapters that cannot write to one another's memory take turns to read every shard. */
    bool unreachable, in_turns;
    uint32_t turn;
    struct digest *first_turn; /* each shard's BLAKE3 then */
};

/* A rank's memory, or after those its scratch memory. NULL if the ranks have none. */
struct residence *run_region(const struct run *run, size_t number);

/* Any of these may end the run, and so free it. */
void run_fail(struct run *run, const struct error *error);
void run_fail_device(struct run *run, size_t device, const struct fault *fault);
void run_take_script(struct run *run, int fd);
void run_take_plan(struct run *run, int fd);
void run_stream(struct run *run);
void run_end_streams(struct run *run); /* once nothing is pending */
void run_exchange(struct run *run);
void run_compute(struct run *run); /* if the workers have anything to compute; then freezes */
void run_freeze(struct run *run);

/* Holds the jobs that the `let` lines name, and sets the manifest's route and adapters to theirs.
 */
int run_find_operands(struct run *run, struct manifest *manifest, const struct caller *caller,
                      struct error *error);
/* `text` is the manifest. A load has its plan by now. */
int run_start_crew(struct run *run, const struct buffer *text, struct error *error);

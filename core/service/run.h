/* One run of a job: open as the caller, plan, reserve, stream, judge, freeze, publish. */
#pragma once

#include "core/opener/opener.h"
#include "core/service/jobs.h"
#include "core/service/workers.h"

/* Checks the route, and sets job->run. `request` comes with its caller filled in. */
int run_start(struct job *job, struct manifest *manifest, const struct buffer *text,
              struct opener_request *request, int root, struct error *error);
void run_free(struct run **run);

/* Returns PENDING if it has to wait for the workers to stop. */
int run_cancel(struct run *run, struct completion *completion);
void run_lose_adapter(struct run *run, const struct adapter *adapter, const char *reason);
/* The job's attach socket is bound, or with `error` could not be. */
void run_door_opened(struct run *run, const struct error *error);
void run_show_progress(const struct run *run, struct buffer *out);

/* Asks a rank's worker to end writing, and on a GPU for its digest. The tag is the rank. */
void freeze_rank(const struct result *result, unsigned rank, worker_callback *callback,
                 void *context);

#include "core/service/jobs.h"

#include "core/service/door.h"
#include "core/service/gauges.h"
#include "core/service/openers.h"
#include "core/service/result_record.h"
#include "core/service/run.h"
#include "core/service/workers.h"

struct job_totals job_totals;
static struct record totals_record;

static void describe_job(struct record *record, struct fields *fields)
{
    struct job *job = CONTAINER(record, struct job, item.record);
    item_describe(&job->item, fields);
    keep_draft(fields, &job->draft);
    keep_text(fields, &job->manifest);
    keep_text(fields, &job->failures);
    KEEP(fields, job->fingerprint);
    keep_result(fields, &job->result);
    door_describe(job, fields);
    keep_charge(fields, &job->place, USER_JOBS);
    keep_charge(fields, &job->texts, USER_DRAFTS);
}

static void describe_totals(struct record *record, struct fields *fields)
{
    (void)record;
    KEEP(fields, job_totals);
}

static const struct record_type job_type = {RECORD_JOB, describe_job},
                                totals_type = {RECORD_TOTALS, describe_totals};

void jobs_restore(void)
{
    record_restore_or_keep(&totals_record, &totals_type);
    while (records_remain(&job_type))
        record_restore(&NEW(struct job, 1)->item.record, &job_type);
}

void jobs_resume(void)
{
    EACH_JOB (job)
        if (job->item.state == STATE_RUNNING)
            job_fail(job, "the server restarted while the job was running; run the job again",
                     NULL);
}

void job_set_owner(struct job *job, uid_t uid)
{
    job->item.uid = uid;
    charge_set(&job->place, USER_JOBS, uid, 1);
    record_touch(&job->item.record);
}

void job_charge_texts(struct job *job, uid_t user)
{
    charge_set(&job->texts, USER_DRAFTS, user, job->manifest.size + job->failures.size);
}

int job_create(const char *name, uid_t uid, gid_t gid, struct error *error)
{
    if (items[ITEM_JOB].list.count >= MAX_JOBS)
        return FAIL(error, ENOSPC, "a mount has at most %d jobs", MAX_JOBS);
    if (usage_check(USER_JOBS, uid, 1, error) < 0)
        return FAIL(error, EDQUOT, "it %s", error->text);
    struct job *job = NEW(struct job, 1);
    item_add(&job->item, ITEM_JOB, name, &job_type);
    job_set_owner(job, uid);
    job->item.gid = gid;
    job->item.mode = 0700;
    item_set_state(&job->item, STATE_DRAFT, "");
    openers_expect_job();
    return 0;
}

void job_delete(struct job *job)
{
    /* Freeing the run lets the commands after a `cancel` go on, and they must find no job. */
    SCOPED(run_free) struct run *run = TAKE(job->run);
    if (run)
        job_fail(job, "cancelled: the job was removed", NULL);
    item_remove(&job->item);
    door_close(&job->door);
    result_release(&job->result);
    draft_release(&job->draft);
    charge_clear(&job->place, USER_JOBS);
    charge_clear(&job->texts, USER_DRAFTS);
    buffer_free(&job->manifest);
    buffer_free(&job->failures);
    free(job);
}

void job_succeed(struct job *job, struct result *result)
{
    job->result = result;
    result_keep(result);
    run_free(&job->run);
    job_totals.done++;
    record_touch(&totals_record);
    gauges_expire();
    item_set_state(&job->item, STATE_DONE, "");
}

void job_fail(struct job *job, const char *reason, struct buffer *failures)
{
    AUTO_BUFFER sentence = {0};
    struct run *run = TAKE(job->run);
    buffer_puts(&sentence, reason);
    record_cut_text(&job->item.record, JOB_FAILURES, &job->failures, 0);
    if (failures && failures->size) {
        job->failures = *failures;
        *failures = (struct buffer){0};
    }
    if (job->result) {
        door_name_holders(job->door, &sentence);
        result_let_go(job->result);
    }
    result_release(&job->result);
    door_give_up(&job->door); /* or `attach` would appear in a job that has ended */
    job_totals.failed++;
    record_touch(&totals_record);
    item_set_state(&job->item, STATE_FAILED, buffer_text(&sentence));
    if (!job->failures.size)
        buffer_printf(&job->failures, "%s\n", job->item.reason.text);
    job_charge_texts(job, job->texts.user);
    run_free(&run); /* last, so that the commands after a `cancel` find the job failed */
}

int job_cancel(struct job *job, struct completion *completion, struct error *error)
{
    if (!job->run)
        return FAIL(error, EINVAL, "the job is %s, not running; rmdir frees it",
                    state_name(job->item.state));
    return run_cancel(job->run, completion);
}

void jobs_lose_adapter(const struct adapter *adapter, const char *reason)
{
    EACH_JOB (job) {
        if (job->run)
            run_lose_adapter(job->run, adapter, reason);
        else if (job->result && result_is_on(job->result, adapter))
            job_fail(job, reason, NULL);
    }
}

struct verification {
    struct result *result;
    struct completion *completion;
    size_t pending;
    struct error error;
    bool changed;
};

static void on_rehashed(void *context, unsigned rank, struct message *answer,
                        const struct worker_failure *failure)
{
    struct verification *check = context;
    const struct resident_rank *resident = &check->result->ranks[rank];
    if (failure && !check->changed) {
        check->error = failure->fault.error;
    } else if (answer && resident->has_digest && !digest_equal(answer->data, &resident->digest)) {
        check->changed = true;
        error_set(
            &check->error, -EBADMSG, "verify failed: rank %u on %s has changed since it was loaded",
            check->result->plan.ranks.at[rank].number, resident->residence->adapter->item.name);
    }
    if (--check->pending)
        return;
    EACH_JOB (job)
        if (check->changed && job->result == check->result)
            job_fail(job, check->error.text, NULL);
    check->completion->done(check->completion, check->error.code ? &check->error : NULL);
    result_release(&check->result);
    free(check);
}

/* Sealed host memory cannot change, so there the worker only confirms that it is sealed. */
int job_verify(struct job *job, struct completion *completion, struct error *error)
{
    if (job->item.state == STATE_FAILED)
        return FAIL(error, EINVAL, "%s", job->item.reason.text);
    if (!job->result || !job->result->plan.ranks.count)
        return FAIL(error, EINVAL, "the job holds no tensors to verify");
    struct verification *check = NEW(struct verification, 1);
    *check =
        (struct verification){result_hold(job->result), completion, job->result->plan.ranks.count};
    for (unsigned rank = 0; rank < job->result->plan.ranks.count; rank++)
        freeze_rank(job->result, rank, on_rehashed, check);
    return PENDING;
}

/* A run's operands, and the stage in which each rank's worker runs its part of the script. */
#include <fcntl.h>

#include "core/service/permission.h"
#include "core/service/run_state.h"

static bool is_placed_alike(const struct result *a, const struct result *b)
{
    bool alike = memcmp(&a->plan.mesh, &b->plan.mesh, sizeof(struct mesh)) == 0;
    for (size_t rank = 0; alike && rank < a->plan.ranks.count; rank++)
        alike = a->ranks[rank].residence->adapter == b->ranks[rank].residence->adapter;
    return alike;
}

static int hold_operand(struct run *run, const char *name, const struct caller *caller,
                        struct error *error)
{
    EACH (operand, run->operands)
        if (equal(operand->job, name))
            return 0;
    if (run->operands.count == MAX_OPERANDS)
        return FAIL(error, E2BIG, "the operands are above the limit of %d jobs", MAX_OPERANDS);
    const struct item *item = item_named(ITEM_JOB, name);
    if (!item || !item_is_readable(item, caller))
        return FAIL(error, EINVAL, "there is no job %s that the writer may read", name);
    struct result *result = as_job(item)->result;
    if (!result || !result->plan.ranks.count)
        return FAIL(error, EINVAL, "job %s holds no tensors: its state is %s", name,
                    state_name(item->state));
    if (run->operands.count && !is_placed_alike(result, run->operands.at[0].result))
        return FAIL(error, EINVAL, "jobs %s and %s do not have the same placement",
                    run->operands.at[0].job, name);
    SET_TEXT(PUSH(run->operands, (struct operand){.result = result_hold(result)})->job, "%s", name);
    return 0;
}

static int follow_operand(struct run *run, struct manifest *manifest, struct error *error)
{
    const struct result *first = run->operands.at[0].result;
    if (first->plan.mesh.nodes != manifest->mesh.nodes ||
        first->plan.mesh.node != manifest->mesh.node)
        return FAIL(error, EINVAL, "job %s has nodes=%u and node=%u, so this job needs the same",
                    run->operands.at[0].job, first->plan.mesh.nodes, first->plan.mesh.node);
    if (manifest->adapters.count)
        return FAIL(error, EINVAL, "line %u: the job runs where its operands are; drop adapters=",
                    manifest->placement_line);
    if (!manifest->placement_line)
        manifest->route = first->route;
    for (size_t i = 0; i < result_devices_with_ranks(first); i++)
        PUSH(manifest->adapters, first->adapters[i]->item.name);
    int result = first->companions.data
                     ? mapping_open(&run->result->companions,
                                    fcntl(first->companions.fd, F_DUPFD_CLOEXEC, 0), false)
                     : 0;
    return result < 0 ? FAIL(error, EMFILE, "the daemon cannot map the operand's config files") : 0;
}

int run_find_operands(struct run *run, struct manifest *manifest, const struct caller *caller,
                      struct error *error)
{
    run->crew_computes = crew_computes(manifest);
    EACH (let, manifest->lets)
        EACH (term, let->terms)
            if (term->kind == TERM_TENSOR && *term->job &&
                hold_operand(run, term->job, caller, error) < 0)
                return FAIL(error, EINVAL, "line %u: %s", let->line, error->text);
    if (!run->operands.count && manifest->mesh.nodes > 1)
        return FAIL(error, EINVAL,
                    "line %u: across nodes, a line must name a finished job's tensor",
                    manifest->lets.at[0].line);
    return run->operands.count ? follow_operand(run, manifest, error) : 0;
}

static void on_computed(void *context, unsigned rank, struct message *answer,
                        const struct worker_failure *failure)
{
    struct run *run = context;
    if (failure) {
        run_fail_device(run, run->result->plan.ranks.at[rank].device, &failure->fault);
        return;
    }
    script_report_add(&run->result->computed, answer->data);
    if (--run->pending == 0)
        run_freeze(run);
}

static void compute_rank(struct run *run, unsigned rank)
{
    struct compute_request request = {rank, MEMORY_OPERANDS + (uint32_t)run->operands.count};
    int fds[1 + COUNT(request.memories)] = {run->script.fd};
    size_t count = 1;
    struct residence *own = run->result->ranks[rank].residence;
    struct adapter *adapter = own->adapter;
    for (size_t i = 0; i < request.memory_count; i++) {
        const struct residence *residence =
            i == MEMORY_RANK ? own
            : i == MEMORY_SCRATCH
                ? run_region(run, run->result->plan.ranks.count + rank)
                : run->operands.at[i - MEMORY_OPERANDS].result->ranks[rank].residence;
        if (!residence)
            continue;
        request.memories[i] = (struct memory_request){residence->id, residence->size};
        fds[count++] = residence->fd;
    }
    worker_ask(adapter, (struct letter){WORKER_COMPUTE, 0, &request, sizeof(request), fds, count},
               on_computed, run, rank);
}

void run_compute(struct run *run)
{
    child_stop(&run->crew);
    if (!run->script.data || run->crew_computes) {
        run_freeze(run);
        return;
    }
    EACH (operand, run->operands)
        if (operand->result->ranks[0].residence->let_go) {
            AUTO_FREE char *reason = format("its operand, job %s, has failed", operand->job);
            job_fail(run->job, reason, NULL);
            return;
        }
    run->stage = COMPUTING;
    run->pending = run->result->plan.ranks.count;
    for (unsigned rank = 0; rank < run->pending; rank++)
        compute_rank(run, rank);
}

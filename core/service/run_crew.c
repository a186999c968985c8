/* A run's operands, and the server's side of its crew. */
#include "core/service/run_state.h"
#include "core/service/settings.h"

static bool may_read(const struct item *job, const struct caller *caller)
{
    bool member = caller->gid == job->gid;
    for (uint32_t i = 0; i < caller->group_count; i++)
        member |= caller->groups[i] == job->gid;
    return caller->reads_any_file || job->mode & (caller->uid == job->uid ? S_IRUSR
                                                  : member                ? S_IRGRP
                                                                          : S_IROTH);
}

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
    const struct item *item = item_named(ITEM_JOB, name);
    if (!item || !may_read(item, caller))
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

int run_find_operands(struct run *run, struct manifest *manifest, const struct caller *caller,
                      struct error *error)
{
    EACH (let, manifest->lets)
        EACH (term, let->terms)
            if (term->kind == TERM_TENSOR && *term->job &&
                hold_operand(run, term->job, caller, error) < 0)
                return FAIL(error, EINVAL, "line %u: %s", let->line, error->text);
    if (!run->operands.count)
        return FAIL(error, EINVAL, "line %u: no line names a tensor of a finished job",
                    manifest->lets.at[0].line);
    const struct result *first = run->operands.at[0].result;
    if (first->plan.mesh.nodes != manifest->mesh.nodes ||
        first->plan.mesh.node != manifest->mesh.node)
        return FAIL(error, EINVAL, "job %s has nodes=%u and node=%u, so this job needs the same",
                    run->operands.at[0].job, first->plan.mesh.nodes, first->plan.mesh.node);
    if (!manifest->placement_line)
        manifest->route = first->route;
    for (size_t i = 0; i < result_devices_with_ranks(first); i++)
        PUSH(manifest->adapters, first->adapters[i]->item.name);
    return 0;
}

static void send_ranks(const struct run *run, uint32_t type, const char *job,
                       const struct result *result, size_t ranks)
{
    struct crew_memory memory = {0};
    int fds[1 + MAX_RANKS] = {result->plan.mapping.fd};
    SET_TEXT(memory.job, "%s", job);
    for (size_t rank = 0; rank < ranks; rank++) {
        memory.sizes[rank] = result->ranks[rank].residence->size;
        fds[1 + rank] = result->ranks[rank].residence->fd;
    }
    child_send(run->crew, &(struct letter){type, 0, &memory, sizeof(memory), fds, 1 + ranks});
}

static void on_crew(void *owner, struct message *message)
{
    struct run *run = owner;
    if (!message) {
        job_fail(run->job, "the process that runs the job's ranks died; run the job again", NULL);
    } else if (message->header.type == CREW_ERROR) {
        run_fail(run, message->data);
    } else if (message->header.type == CREW_PLAN) {
        run_take_plan(run, take_fd(&message->fds[0]));
    } else {
        run->result->exchanged = *(struct crew_report *)message->data;
        child_stop(&run->crew);
        run_freeze(run);
    }
}

int run_start_crew(struct run *run, const struct buffer *text, struct error *error)
{
    const struct result *result = run->result,
                        *like = run->operands.count ? run->operands.at[0].result : result;
    AUTO_BUFFER visible = {0};
    AUTO_BUFFER message = {0};
    struct crew_request *request =
        memset(buffer_extend(&message, sizeof(*request)), 0, sizeof(*request));
    request->cluster_key = settings.cluster_key;
    buffer_puts(&visible, "CUDA_VISIBLE_DEVICES=");
    for (size_t device = 0, listed = 0; device < result_devices_with_ranks(like); device++) {
        request->devices[device] = result->adapters[device]->exposure;
        if (!adapter_is_host(result->adapters[device]))
            buffer_printf(&visible, "%s%s", listed++ ? "," : "",
                          request->devices[device].identity.physical);
    }
    buffer_add(&message, text->data, text->size);

    TRY(child_start(&run->crew, "crew", visible.data, on_crew, run, error));
    EACH (operand, run->operands)
        send_ranks(run, CREW_OPERAND, operand->job, operand->result, like->plan.ranks.count);
    if (!run->operands.count)
        send_ranks(run, CREW_OPERAND, "", result, 0);
    child_send(run->crew, &(struct letter){CREW_START, 0, message.data, message.size});
    if (!run->operands.count)
        child_send(run->crew,
                   &(struct letter){CREW_BOARD, .fds = &result->board.fd, .fd_count = 1});
    return 0;
}

void run_exchange(struct run *run)
{
    run->stage = EXCHANGING;
    send_ranks(run, CREW_MEMORY, "", run->result, run->result->plan.ranks.count);
}

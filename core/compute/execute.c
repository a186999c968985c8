/* Runs a program's steps. A value that is not a result has memory only while it is needed. */
#include "core/base/text.h"
#include "core/compute/program.h"

static void free_scratch(struct memory **memory)
{
    if (*memory)
        (*memory)->runtime->backend->release(*memory);
    free(TAKE(*memory));
}

static int make_scratch(struct runtime *runtime, uint64_t bytes, struct memory **made,
                        struct error *error)
{
    *made = NEW(struct memory, 1);
    **made =
        (struct memory){runtime, round_up(MAX(bytes, 1), runtime->backend->granularity), .fd = -1};
    if (runtime->backend->allocate(*made, error) < 0)
        return FAIL(error, -error->code, "cannot make %s for an intermediate value: %s",
                    size_text(bytes).text, error->text);
    return 0;
}

/* Parts arrive whole, one after another, and are then interleaved on the device. */
static int gather(struct team *team, const struct step *step, struct error *error)
{
    const struct backend *backend = team->runtime->backend;
    const struct value *output = step->output;
    SCOPED(free_scratch) struct memory *arrived = NULL;
    if (step->rows > 1)
        TRY(make_scratch(team->runtime, output->bytes, &arrived, error));
    TRY(team_move(team, step->opcode, step->input->region, step->sends,
                  arrived ? (struct region){arrived} : output->region, step->receives,
                  step->largest, error));
    for (uint32_t member = 0; arrived && member < team->group.count; member++) {
        struct slice part = step->receives[member];
        TRY(backend->copy_rows(team->runtime,
                               region_address(output->region, part.start / step->rows),
                               output->bytes / step->rows, arrived->address + part.start,
                               part.count / step->rows, step->rows, error));
    }
    return backend->synchronize(team->runtime, error);
}

static int run_step(struct team *team, const struct step *step, struct error *error)
{
    const struct value *input = step->input, *output = step->output;
    switch (step->opcode) {
    case STEP_COPY:
        return team->runtime->backend->copy_rows(team->runtime, region_address(output->region, 0),
                                                 output->bytes, region_address(input->region, 0),
                                                 input->bytes, 1, error);
    case OPCODE_ALL_GATHER:
        return gather(team, step, error);
    case OPCODE_ALL_TO_ALL:
        return team_move(team, step->opcode, input->region, step->sends, output->region,
                         step->receives, step->largest, error);
    case OPCODE_BROADCAST:
        return team_broadcast(team, step->root, input->region, output->region, output->bytes,
                              error);
    default:
        return team_reduce(team, step->opcode, input->dtype, input->region, step->sends,
                           output->region, error);
    }
}

int program_run(struct program *program, struct memory *result, struct error *error)
{
    struct runtime *runtime = program->team->runtime;
    for (size_t i = 0; i < program->steps.count; i++) {
        const struct step *step = &program->steps.at[i];
        int status = 0;
        if (step->output->home == IN_RESULT)
            step->output->region.memory = result;
        else
            status =
                make_scratch(runtime, step->output->bytes, &step->output->region.memory, error);
        if (status < 0 || run_step(program->team, step, error) < 0 ||
            runtime->backend->synchronize(runtime, error) < 0)
            return step->line ? FAIL(error, -error->code, "line %u: %s", step->line, error->text)
                              : error->code;
        struct value *used[] = {step->input, step->output};
        for (size_t j = 0; j < COUNT(used); j++)
            if (used[j]->home == IN_SCRATCH && used[j]->last_use == i)
                free_scratch(&used[j]->region.memory);
        post_progress();
    }
    return 0;
}

/* Gives a program's values their places: results in the rank, and the rest in scratch memory,
 * each only for as long as it is needed. */
#include "core/compute/expr.h"

struct scratch {
    VECTOR(struct slice) holes; /* in order, and apart */
    uint64_t size;
};

static uint64_t room_for(const struct value *value)
{
    return round_up(value->bytes, TENSOR_ALIGNMENT);
}

static uint64_t take(struct scratch *scratch, uint64_t bytes)
{
    EACH (hole, scratch->holes) {
        if (hole->count < bytes && hole->start + hole->count < scratch->size)
            continue;
        uint64_t start = hole->start;
        if (hole->count > bytes)
            *hole = (struct slice){start + bytes, hole->count - bytes};
        else
            REMOVE_AT(scratch->holes, (size_t)(hole - scratch->holes.at));
        scratch->size = MAX(scratch->size, start + bytes);
        return start;
    }
    scratch->size += bytes;
    return scratch->size - bytes;
}

static void give_back(struct scratch *scratch, struct slice freed)
{
    size_t at = scratch->holes.count;
    struct slice *holes = PUSH(scratch->holes, freed) - at;
    for (; at && holes[at - 1].start > freed.start; at--)
        holes[at] = holes[at - 1];
    holes[at] = freed;
    for (size_t i = MIN(at + 1, scratch->holes.count - 1); i >= MAX(at, 1); i--)
        if (holes[i - 1].start + holes[i - 1].count == holes[i].start) {
            holes[i - 1].count += holes[i].count;
            REMOVE_AT(scratch->holes, i);
        }
}

static int place_result(struct program *program, const struct binding *binding, struct plan *plan,
                        struct error *error)
{
    struct value *value = binding->value;
    if (value->dtype == DTYPE_C128)
        return FAIL(error, ENOTSUP,
                    "safetensors cannot store C128; cast it with c64(x), or start its name with _");

    if (value->placed) /* an operand, or a result under another name */
        TRY(materialise(program, expr_of_value(program, value), true, &value, error));
    value->memory = MEMORY_RANK;
    value->placed = true;
    size_t length = strlen(binding->name);
    struct plan_tensor tensor = {.name = plan_add_text(plan, binding->name, length),
                                 .name_length = (uint32_t)length,
                                 .dtype = value->dtype,
                                 .dims = value->dims};
    return plan_add_tensor(plan, tensor, value->shape, &value->offset, error);
}

static int place_step(struct step *step, size_t number, struct scratch *scratch,
                      struct buffer *script, struct error *error)
{
    for (size_t i = 0; i < step->values.count; i++) {
        struct value *value = step->values.at[i];
        if (!value->placed && value->bytes)
            value->offset = take(scratch, room_for(value));
        else if (!value->placed)
            value->memory = MEMORY_RANK; /* there may be no scratch memory to be empty in */
        value->placed = true;
        if (step->collective)
            continue;
        step->launch.views[i].memory = value->memory;
        step->launch.views[i].offset = value->offset;
    }
    EACH (entry, step->values) {
        struct value *value = *entry;
        if (value->memory != MEMORY_SCRATCH || value->last_use != number)
            continue;
        give_back(scratch, (struct slice){value->offset, room_for(value)});
        value->last_use = SIZE_MAX;
    }
    if (scratch->size > UINT64_C(1) << 56)
        return FAIL(error, EOVERFLOW, "%s: the bytes of the intermediate values overflow",
                    step->launch.label);
    step->written = script->size;
    return step->collective ? 0 : script_add(script, &step->launch, error);
}

int program_place(struct program *program, struct plan *plan, struct buffer *script,
                  struct error *error)
{
    EACH (entry, program->scopes.at[0]->bindings) {
        if ((*entry)->name[0] == '_')
            continue;
        program_begin(program, (*entry)->line, (*entry)->name);
        if (place_result(program, *entry, plan, error) < 0)
            return FAIL(error, -error->code, "%s: %s", program->label, error->text);
    }
    struct scratch scratch = {0};
    int result = 0;
    for (size_t i = 0; result == 0 && i < program->steps.count; i++)
        result = place_step(&program->steps.at[i], i, &scratch, script, error);
    script_end_rank(script, plan->ranks.count - 1, scratch.size);
    free(scratch.holes.at);
    return result;
}

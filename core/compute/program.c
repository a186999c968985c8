/* Names, wildcards, and where each value lives. */
#include "core/compute/program.h"

#include <search.h>

#include "core/base/text.h"
#include "core/shard/catalog.h"

static int compare_bindings(const void *a, const void *b)
{
    return strcmp(((const struct binding *)a)->name, ((const struct binding *)b)->name);
}

static struct binding *find(const struct scope *scope, const char *name)
{
    struct binding **found = tfind(&(struct binding){name}, &scope->tree, compare_bindings);
    return found ? *found : NULL;
}

static void define(struct scope *scope, const char *name, struct value *value)
{
    struct binding *binding = find(scope, name);
    if (!binding) {
        binding = *PUSH(scope->bindings, NEW(struct binding, 1));
        binding->name = format("%s", name);
        if (!tsearch(binding, &scope->tree, compare_bindings))
            out_of_memory();
    }
    binding->value = value;
}

static struct scope *add_scope(struct program *program, const char *job)
{
    struct scope *scope = *PUSH(program->scopes, NEW(struct scope, 1));
    scope->job = job;
    return scope;
}

static const struct scope *scope_of(const struct program *program, const char *job)
{
    size_t i = program->scopes.count - 1;
    while (i && !equal(program->scopes.at[i]->job, job))
        i--;
    return program->scopes.at[i];
}

struct value *value_new(enum dtype dtype, const uint64_t *shape, uint32_t dims, struct error *error)
{
    struct value value = {dtype, dims, .home = IN_SCRATCH};
    if (!tensor_bytes(dtype, shape, dims, &value.bytes)) {
        error_set(error, -EOVERFLOW, "the result's size overflows, or is not whole bytes");
        return NULL;
    }
    value.shape = duplicate(shape, dims * sizeof(*shape));
    return duplicate(&value, sizeof(value));
}

void program_init(struct program *program, struct team *team)
{
    *program = (struct program){team};
    add_scope(program, "");
}

void program_add_operand(struct program *program, const char *job, const struct plan *plan,
                         size_t rank, struct memory *memory)
{
    struct scope *scope = add_scope(program, job);
    for (uint32_t i = 0; i < plan->ranks.at[rank].tensor_count; i++) {
        const struct plan_tensor *tensor = &plan->tensors.at[plan->ranks.at[rank].first_tensor + i];
        struct value value = {tensor->dtype, tensor->dims, (uint64_t *)plan_shape(plan, tensor),
                              tensor->bytes, IN_OPERAND,   {memory, tensor->offset}};
        define(scope, plan_text(plan, tensor->name), duplicate(&value, sizeof(value)));
    }
}

static char *fill_in(const char *pattern, const char *text)
{
    const char *star = strchr(pattern, '*');
    return star ? format("%.*s%s%s", (int)(star - pattern), pattern, text, star + 1)
                : format("%s", pattern);
}

static void add_step(struct program *program, struct step step)
{
    step.input->last_use = step.output->last_use = program->steps.count;
    PUSH(program->steps, step);
}

/* Runs the line once, with `text` for its *. */
static int evaluate(struct program *program, const struct let *let, const char *text,
                    struct binding *made, struct error *error)
{
    struct value *stack[MAX_TERMS + 1] = {0};
    size_t depth = 0;
    int64_t number = 0;
    EACH (term, let->terms) {
        if (term->kind == TERM_NUMBER) {
            number = term->number;
        } else if (term->kind == TERM_TENSOR) {
            AUTO_FREE char *name = fill_in(term->name, text);
            const struct binding *binding = find(scope_of(program, term->job), name);
            if (!binding)
                return FAIL(error, ENOENT, "there is no tensor {%s:%s}", term->job, name);
            stack[depth++] = binding->value;
        } else {
            const struct value *counts =
                function_argument(term->function) == TENSOR_ARGUMENT && depth ? stack[--depth]
                                                                              : NULL;
            struct step step = {term->function, let->line, stack[depth ? --depth : 0]};
            TRY(plan_collective(program->team, &step, number, counts, error));
            add_step(program, step);
            stack[depth++] = step.output;
        }
    }
    made->value = stack[0];
    return 0;
}

static int run_line(struct program *program, const struct let *let, bool staged, bool *ran,
                    struct error *error)
{
    const struct term *starred = NULL;
    EACH (term, let->terms) {
        if (term->kind == TERM_TENSOR && !starred && strchr(term->name, '*'))
            starred = term;
        if (term->kind == TERM_TENSOR && staged && !strchr(term->name, '*') &&
            !find(scope_of(program, term->job), term->name))
            return 0;
    }
    const struct scope *scope = starred ? scope_of(program, starred->job) : NULL;
    size_t before = starred ? strcspn(starred->name, "*") : 0,
           fixed = starred ? strlen(starred->name) - 1 : 0;
    /* New names appear only after the line, so that it never matches its own results. */
    size_t candidates = scope ? scope->bindings.count : 1, count = 0;
    AUTO_FREE struct binding *made = NEW(struct binding, candidates);
    for (size_t i = 0; i < candidates; i++) {
        const char *name = scope ? scope->bindings.at[i]->name : "";
        if (starred && (strlen(name) < fixed || strncmp(name, starred->name, before) != 0 ||
                        !ends_with(name, starred->name + before + 1)))
            continue;
        AUTO_FREE char *text = duplicate(name + before, strlen(name) - fixed);
        made[count].name = fill_in(let->name, text);
        if (evaluate(program, let, text, &made[count], error) < 0)
            return FAIL(error, -error->code, "line %u, tensor '%s': %s", let->line,
                        made[count].name, error->text);
        count++;
    }
    for (size_t i = 0; i < count; i++) {
        define(program->scopes.at[0], made[i].name, made[i].value);
        free((char *)made[i].name);
    }
    *ran = count > 0;
    return 0;
}

int program_build(struct program *program, const struct manifest *manifest, bool staged,
                  struct error *error)
{
    program->ran = NEW(bool, manifest->lets.count);
    for (size_t i = 0; i < manifest->lets.count; i++)
        TRY(run_line(program, &manifest->lets.at[i], staged, &program->ran[i], error));
    return team_share(program->team, OPCODE_END, NULL, 0, NULL, error);
}

int program_place(struct program *program, struct plan *plan, struct error *error)
{
    EACH (entry, program->scopes.at[0]->bindings) {
        const struct binding *binding = *entry;
        struct value *value = binding->value;
        if (binding->name[0] == '_')
            continue;
        if (value->home != IN_SCRATCH) { /* an operand, or a result under another name */
            struct step step = {STEP_COPY, 0, value, duplicate(value, sizeof(*value))};
            add_step(program, step);
            value = step.output;
        }
        value->home = IN_RESULT;
        struct plan_tensor tensor = {.name =
                                         plan_add_text(plan, binding->name, strlen(binding->name)),
                                     .name_length = (uint32_t)strlen(binding->name),
                                     .dtype = value->dtype,
                                     .dims = value->dims};
        TRY(plan_add_tensor(plan, tensor, value->shape, &value->region.offset, error));
    }
    return 0;
}

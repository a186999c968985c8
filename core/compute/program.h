/* One rank's part of a compute job: its values, and the steps that make them. A program is built
 * whole, with the rest of its team, before any memory is reserved. It belongs to the rank's thread,
 * and lasts as long as the job's process. */
#pragma once

#include "core/manifest/manifest.h"
#include "core/mesh/team.h"
#include "core/plan/plan.h"

#define STEP_COPY OPCODE_COUNT

struct value {
    enum dtype dtype;
    uint32_t dims;
    uint64_t *shape, bytes;
    enum { IN_OPERAND, IN_SCRATCH, IN_RESULT } home;
    struct region region;
    size_t last_use; /* the last step that needs it */
};

struct step {
    enum opcode opcode;
    unsigned line;
    struct value *input, *output;
    uint32_t root;
    uint64_t rows;    /* all_gather: the parts interleave this many times */
    uint64_t largest; /* slice between any two members */
    struct slice *sends, *receives;
};

struct binding {
    const char *name;
    struct value *value;
};

/* Tensors by name, in the order that they were first defined. */
struct scope {
    const char *job; /* "" for the job's own */
    VECTOR(struct binding *) bindings;
    void *tree;
};

struct program {
    struct team *team;
    VECTOR(struct scope *) scopes; /* the job's own is first */
    VECTOR(struct step) steps;
    bool *ran; /* for each let line */
};

void program_init(struct program *program, struct team *team);
void program_add_operand(struct program *program, const char *job, const struct plan *plan,
                         size_t rank, struct memory *memory);
/* With `staged`, a line whose operands are on another pipeline stage is passed over. */
int program_build(struct program *program, const struct manifest *manifest, bool staged,
                  struct error *error);
/* Adds the program's results to the plan's last rank. */
int program_place(struct program *program, struct plan *plan, struct error *error);
int program_run(struct program *program, struct memory *result, struct error *error);

/* For the files of this folder. */
struct value *value_new(enum dtype dtype, const uint64_t *shape, uint32_t dims,
                        struct error *error);
int plan_collective(struct team *team, struct step *step, int64_t number,
                    const struct value *counts, struct error *error);

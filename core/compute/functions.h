/* The functions and operators of an expression. Pure. */
#pragma once

#include "core/base/error.h"

struct program;
struct expr;

struct call {
    struct program *program;
    const struct function *function;
    struct expr **arguments;
    uint32_t count;
};

/* Checks the arguments, adds any steps that the call needs, and gives its value. */
typedef int builder(const struct call *call, struct expr **value, struct error *error);

struct function {
    const char *name, *form;
    uint32_t least, most; /* arguments */
    builder *build;
    int variant; /* the builder's: an operation, dtype, reduction, kind of launch or opcode */
};

#define NEGATION "unary -"

const struct function *function_named(const char *name);
/* Fails, suggesting the nearest. */
int function_unknown(const char *name, struct error *error);

builder build_arithmetic, build_inexact, build_comparison, build_isfinite, build_clamp, build_where,
    build_cast, build_full;
builder build_reduction, build_transpose, build_product, build_gather, build_scatter;
builder build_collective;

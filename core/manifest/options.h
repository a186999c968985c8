/* The manifest's KEY=VALUE lines: one row of a table each. For this folder. */
#pragma once

#include "core/manifest/manifest.h"

enum { MAX_OPTIONS = 32 };

/* Where each option was first given, and a digest of its value. */
struct options_seen {
    unsigned line[MAX_OPTIONS];
    struct digest value[MAX_OPTIONS];
    struct buffer shared; /* the lines that must be the same on every node */
};

static inline void options_seen_free(struct options_seen *seen)
{
    buffer_free(&seen->shared);
}

bool is_option(const char *key);
/* Applies one line, and adds it to `canonical`. The manifest keeps pointers into `value`. */
int option_set(struct manifest *manifest, struct options_seen *seen, const char *key, char *value,
               unsigned line, struct buffer *canonical, struct error *error);
/* Checks the options against one another, once all are known. */
int options_check(const struct manifest *manifest, const struct options_seen *seen,
                  struct error *error);

/* The manifest: what a job is asked to do. Parsing touches no file. Pure. */
#pragma once

#include "core/manifest/sums.h"

#define MAX_MANIFEST_BYTES (256 * MIB)
enum { MAX_LINE_BYTES = 16384, MAX_NAME_LENGTH = 64, MAX_PATTERNS = 1024 };

enum op { OP_LOAD, OP_DIGEST };

struct source {
    const char *path;
    bool is_sums_file;
    struct expected_sum sum;
};

/* Every text points into `storage`. */
struct manifest {
    char *storage;
    enum op op;
    const char *route;
    VECTOR(const char *) adapters;
    VECTOR(struct source) sources;
    VECTOR(const char *) only;
    bool raw, verify_hub;
    enum algorithm hash;

    unsigned placement_line; /* of adapters=, else of route=, else 0 */
    bool has_relative_paths;
    struct digest fingerprint; /* the same for manifests that differ only in layout */
};

#define AUTO_MANIFEST SCOPED(manifest_free) struct manifest

/* `text` is the lines before `run`. Free the manifest whatever the result. */
int manifest_parse(const char *text, size_t size, struct manifest *manifest, struct error *error);
void manifest_free(struct manifest *manifest);

enum line_kind { LINE_BLANK, LINE_RUN, LINE_OTHER };
enum line_kind manifest_line_kind(const char *line, size_t length);

const char *op_name(enum op op);
/* For jobs and routes. */
bool is_valid_name(const char *name);

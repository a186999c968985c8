/* The config and tokenizer files that lie beside a checkpoint, packed into one sealed file. */
#pragma once

#include "core/base/files.h"
#include "core/opener/view.h"

enum { MAX_COMPANIONS = 64 };

/* The pack starts with this table. Offsets count from its start. */
struct companions {
    uint64_t count;
    struct companion {
        char name[NAME_MAX + 1];
        uint64_t offset, size;
    } files[MAX_COMPANIONS];
};

/* Returns the pack. A file that is closed to the caller, or does not fit, is left out; one that
 * cannot be read for another reason is an error. For the opener. */
int companions_pack(const struct view *view, const char *directory);

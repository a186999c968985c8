/* The lines of a manifest or a checksum file, however an editor has saved them. Pure. */
#pragma once

#include "core/base/error.h"

enum { MAX_LINE_BYTES = 16384 };

enum line_kind { LINE_BLANK, LINE_RUN, LINE_OTHER };
enum line_kind manifest_line_kind(const char *line, size_t length);

struct lines {
    char *at, *end;
    unsigned number; /* of the last that was taken */
};

/* `text` is followed by a NUL, and is cut up in place. */
struct lines lines_over(char *text, size_t size);
/* 1 with the next line that is neither blank nor a comment, less its indent; 0 at the end. */
int lines_next(struct lines *lines, char **line, struct error *error);

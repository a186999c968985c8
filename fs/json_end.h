/* A route.json may come in several writes. This finds the one that completes it. Pure. */
#pragma once

#include "core/base/buffer.h"

/* All zeros is the start of a text. */
struct json_end {
    size_t scanned;
    uint32_t depth;
    bool in_string, escaped;
};

/* Looks at what has been added to `text`. True once more of it could not make it valid. */
bool json_has_ended(struct json_end *end, const struct buffer *text);
